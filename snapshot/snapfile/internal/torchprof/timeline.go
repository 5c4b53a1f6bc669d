package torchprof

import (
	"fmt"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/format/budget"
	"github.com/segalloc/segalloc/internal/format/input"
	"github.com/segalloc/segalloc/internal/format/pyjson"
	"github.com/segalloc/segalloc/internal/format/schema"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// categories has PyTorch's names in the order in which a raw timeline numbers them. The last stands for none.
var categories = [...]string{"PARAMETER", "OPTIMIZER_STATE", "INPUT", "TEMPORARY", "ACTIVATION", "GRADIENT", "AUTOGRAD_DETAIL", ""}

const tensorsNote = "a memory timeline has only the memory that the profiled code used, so the allocator may have held more"

// The actions of a raw timeline.
const (
	actionPreexisting = 1 + iota
	actionCreate
	actionNewVersion // Two rows take a tensor's bytes from one category and give them to another, or to the same.
	actionDestroy
)

// row is one entry of a raw timeline. Its bytes are negative if they are taken away.
type row struct{ nanos, action, bytes, category int64 }

func (r row) event() trace.Event {
	return trace.Event{Size: device.Size(max(r.bytes, -r.bytes)), UnixMicro: max(r.nanos, 0) / 1000, Label: categories[r.category]}
}

// ReadTimeline reads what export_memory_timeline writes to a name that ends in raw.json.gz.
func ReadTimeline(in *input.Window, b *budget.Budget) (*snapshot.Snapshot, error) {
	c := pyjson.NewCursor(in, b)
	m := newSizeMatcher(&builder{budget: b})
	var sum schema.Sum
	var leaving row // A tensor's new version takes two rows. This is the first, until the second comes.
	for i := range c.Items() {
		r, ok := readRow(c)
		if !ok || !r.fits(leaving) {
			c.Fail(fmt.Errorf("%w: row %d of the memory timeline is not a time, an action, a size and a category, as PyTorch writes them", schema.ErrNotSnapshot, i+1))
			break
		}
		e := r.event()
		if err := sum.Add(e.Size); err != nil {
			c.Fail(fmt.Errorf("%w: row %d of the memory timeline: %w", schema.ErrNotSnapshot, i+1, err))
			break
		}
		switch {
		case r.bytes == 0:
		case r.action == actionPreexisting:
			m.preexisting(e.Size, e.Label)
		case r.action == actionCreate:
			m.alloc(e)
		case r.action == actionDestroy:
			m.free(e)
		case r.bytes < 0:
			leaving = r
		default:
			if r.category != leaving.category { // A block has one label, so the tensor becomes another block.
				m.free(leaving.event())
				m.alloc(e)
			}
			leaving = row{}
		}
	}
	if err := c.Close(); err != nil {
		return nil, err
	}
	snap := &snapshot.Snapshot{Source: snapshot.MemoryTimeline, Notes: []string{tensorsNote, bySizeNote}}
	if m.events.Len()+len(m.trace.Initial) > 0 {
		snap.Traces = []snapshot.Trace{m.finish()}
	}
	return snap, nil
}

func readRow(c *pyjson.Cursor) (r row, ok bool) {
	var fields [4]int64
	for i := range c.Items() {
		n, isInteger := parseInteger(c.Scalar())
		if !isInteger || i == len(fields) {
			return row{}, false
		}
		fields[i] = n
		ok = i == len(fields)-1
	}
	r = row{nanos: fields[0], action: fields[1], bytes: fields[2], category: fields[3]}
	return r, ok && 0 <= r.category && r.category < int64(len(categories))
}

// fits reports whether the sign of r's bytes suits its action. leaving is the row before it, if that began a new version.
func (r row) fits(leaving row) bool {
	if leaving != (row{}) {
		return r.action == actionNewVersion && r.bytes == -leaving.bytes
	}
	switch r.action {
	case actionPreexisting, actionCreate:
		return r.bytes >= 0
	case actionNewVersion, actionDestroy:
		return r.bytes <= 0
	default:
		return false
	}
}
