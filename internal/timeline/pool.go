package timeline

import (
	"strconv"

	"github.com/segalloc/segalloc/internal/extent"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// defaultPool is what segalloc calls its default pool.
const defaultPool = "default"

// Pool is one of segalloc's pools, by name, or one of PyTorch's, by ID. The zero Pool is the default of either.
type Pool struct {
	Name string
	ID   trace.PoolID
}

func poolOf(name string, id trace.PoolID) Pool {
	switch name {
	case "":
		return Pool{ID: id}
	case defaultPool:
		return Pool{}
	}
	return Pool{Name: name}
}

// PoolOf returns the pool that a segment is in.
func PoolOf(s *snapshot.Segment) Pool { return poolOf(s.Pool, s.PoolID) }

// PoolOfEvent returns the pool that an event names. Most of PyTorch's name none.
func PoolOfEvent(e *trace.Event) Pool {
	if e.Recorded == nil {
		return poolOf(e.Pool, trace.PoolID{})
	}
	return poolOf(e.Pool, e.Recorded.PoolID)
}

// IsDefault reports whether p is the default pool.
func (p Pool) IsDefault() bool { return p == Pool{} }

// String returns `pool "name"`, "pool (1, 0)" or "the default pool".
func (p Pool) String() string {
	switch {
	case p.Name != "":
		return "pool " + strconv.Quote(p.Name)
	case p.IsDefault():
		return "the default pool"
	}
	return "pool " + p.ID.String()
}

// findPools gives each block the pool of the span that it was allocated in.
func (t *Timeline) findPools() {
	private := extent.New[*Span]()
	spans := t.Spans
	for i := range t.Blocks {
		b := &t.Blocks[i]
		for ; len(spans) > 0 && spans[0].From <= b.From; spans = spans[1:] {
			if s := &spans[0]; !PoolOf(&s.Segment).IsDefault() {
				private.Cut(s.Addr, s.Size)
				private.Put(s.Addr, s.Size, s)
			}
		}
		if e, ok := private.Covering(b.Addr, 1); ok && b.From < e.Value.Until {
			b.Pool = PoolOf(&e.Value.Segment)
		}
	}
}
