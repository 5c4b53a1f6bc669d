package stress

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/stress/internal/monitor"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/extent"
)

const alignment = 512

// block is a block that an actor has allocated, with what the run knows of it.
type block struct {
	alloc.Block
	pool     pool
	mappings []*monitor.Mapping // several if it spans
	freed    atomic.Bool        // set before the call to Free
	// writers are the ranks of failed work that has used it. It is set before freed is.
	writers []*monitor.Engine

	// The fields below belong to the actor that holds the block.
	stream *alloc.Stream // all work on it is ordered before this stream's next
	tag    byte          // what every byte holds
}

func (b *block) spans() bool { return len(b.mappings) > 1 }

// hasComeBack reports whether the block was freed after failed work, and every rank of that work has stopped since.
func (b *block) hasComeBack() bool {
	return b.freed.Load() && b.writers != nil && !slices.ContainsFunc(b.writers, func(e *monitor.Engine) bool { return !e.Stopping.Load() })
}

// sharesMemory reports whether the two lie on one physical allocation, at least in part.
func (b *block) sharesMemory(other *block) bool {
	for _, mine := range b.mappings {
		for _, theirs := range other.mappings {
			if mine.SharesMemory(theirs) {
				return true
			}
		}
	}
	return false
}

// model knows the memory that must not be handed out: live blocks, and those that were
// freed under a pin or a graph. One that failed work has used stays until that work's ranks have stopped.
type model struct {
	mu    sync.Mutex
	taken extent.Map[*block]
}

func (m *model) init() { m.taken = extent.New[*block]() }

// add returns a block that b overlaps, if there is one.
func (m *model) add(b *block) (clash *block) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, e := range m.taken.Overlapping(b.Ptr(), b.Size()) {
		if other := e.Value; b.sharesMemory(other) && !other.hasComeBack() || !other.freed.Load() {
			clash = other
		}
		m.taken.Delete(e.Start)
	}
	m.taken.Put(b.Ptr(), b.Size(), b)
	return clash
}

// through returns a block that lies on one of the given mappings, if there is one.
func (m *model) through(mappings []*monitor.Mapping) *block {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, mapping := range mappings {
		for _, e := range m.taken.Overlapping(mapping.Range()) {
			if slices.Contains(e.Value.mappings, mapping) && !e.Value.hasComeBack() {
				return e.Value
			}
		}
	}
	return nil
}

// remove must come before the call that lets b be reused.
func (m *model) remove(b *block) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if e, _ := m.taken.Get(b.Ptr()); e.Value == b {
		m.taken.Delete(b.Ptr())
	}
}

func (m *model) live() (list []*block) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for e := range m.taken.All() {
		if !e.Value.freed.Load() {
			list = append(list, e.Value)
		}
	}
	return list
}

// alloc allocates a block, and enters it in the model.
func (k *rank) alloc(p pool, size device.Size, s *alloc.Stream) (*block, error) {
	b, err := p.Alloc(size, s)
	return k.enter(p, size, s, b, err)
}

// enter checks the result of an allocation.
func (k *rank) enter(p pool, size device.Size, s *alloc.Stream, got alloc.Block, err error) (*block, error) {
	k.count(allocate, err)
	if _, ok := errors.AsType[*alloc.OOMError](err); ok {
		k.count(outOfMemory, nil)
	}
	if errors.Is(err, monitor.ErrRefused) {
		k.violation("%s: rule 5: a target's failure has failed an allocation: %v", k.name, err)
	}
	if err != nil {
		return nil, err
	}
	return k.admit(p, size, s, got), nil
}

// admit checks a block that has been handed out, and enters it in the model.
func (k *rank) admit(p pool, size device.Size, s *alloc.Stream, got alloc.Block) *block {
	b := &block{Block: got, pool: p, mappings: k.dev.MappingsOf(got.Ptr(), size), stream: s}
	if b.spans() {
		k.count(spanningBlock, nil)
	}
	clash := k.model.add(b)
	twin := k.model.through(k.dev.AliasesOf(b.mappings))
	var wrong string
	switch {
	case got.Size() != size || got.Ptr()%alignment != 0:
		wrong = fmt.Sprintf("is not %d aligned bytes", size)
	case b.mappings == nil:
		wrong = "is not inside one segment, or neighbouring pages"
	case clash != nil && clash.freed.Load():
		wrong = fmt.Sprintf("overlaps %v, which a pin, a graph or failed work still holds", clash)
	case clash != nil:
		wrong = fmt.Sprintf("overlaps the live %v", clash)
	case twin != nil:
		wrong = fmt.Sprintf("and %v have a page in use through two mappings", twin)
	default:
		return b
	}
	k.violation("%s: %v of pool %q %s", k.name, b, p.Name(), wrong)
	return b
}

// free frees a block, which nothing may prevent.
func (k *rank) free(a *actor, b *block) {
	k.model.remove(b)
	k.freeHeld(a, b)
}

// freeHeld frees a block that must not be reused yet, and so stays in the model.
func (k *rank) freeHeld(a *actor, b *block) {
	b.freed.Store(true)
	err := k.unlessCheck(k.mem.Free(b.Block))
	if k.count(free, err); err != nil {
		a.unexpected(err)
	}
}

// unlessCheck drops the error of a free that has worked, although debug mode could not check the block.
func (k *rank) unlessCheck(err error) error {
	if err != nil && k.tuning == debugging && expected(err) {
		return nil
	}
	return err
}
