package gorgonia

import (
	"errors"
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/contrib/gorgonia/internal/reach"
)

// holder is something of Gorgonia's that keeps tensors from one step to the next.
// Its methods are called with the engine's lock held.
type holder interface {
	// endStep drops the references that the next step does not need.
	endStep(failed bool)
	// roots returns the values through which it refers to tensors.
	roots() []any
}

// walker leaves out graphs, for which their machines answer, and what other goroutines may be changing.
var walker = reach.Avoiding((*G.Node)(nil), (*G.ExprGraph)(nil), (*Engine)(nil), (*alloc.Allocator)(nil), (*comm.Comm)(nil))

func (e *Engine) hold(h holder) error {
	return e.locked(func() error {
		if err := e.checkHolderGrowth(); err != nil {
			return err
		}
		e.holders[h] = e.steps
		return nil
	})
}

// checkHolds returns an error if h has been closed.
func (e *Engine) checkHolds(h holder, what string) error {
	return e.locked(func() error {
		if _, open := e.holders[h]; !open {
			return fmt.Errorf("gorgonia: the %s is %w", what, alloc.ErrClosed)
		}
		return nil
	})
}

// release stops looking at h, after moving to Go's heap what only h might have kept alive.
func (e *Engine) release(h holder) error {
	err := e.locked(func() error {
		if _, open := e.holders[h]; !open {
			return nil
		}
		delete(e.holders, h)
		h.endStep(false)
		err := e.evacuate(h.roots(), held)
		if e.step == nil {
			err = errors.Join(err, e.sweep())
		}
		return err
	})
	if errors.Is(err, errClosed) {
		return nil
	}
	return err
}

// sweep frees the blocks that are not lasting, and that no holder refers to. It needs the lock.
func (e *Engine) sweep() error {
	var errs []error
	needed := map[*region]bool{}
	for h := range e.holders {
		walker.Walk(h.roots(), func(address uintptr, t *tensor.Dense) {
			r := e.regions.at(address)
			// A tensor that the program made with the engine in a step would otherwise make lasting blocks between steps.
			// A lasting tensor is left alone, since another goroutine may be filling it.
			if t != nil && (r == nil || r.life != lasting) {
				e.detach(t)
			}
			if r != nil {
				needed[r] = true
				errs = append(errs, e.prolong(r, held))
			}
		})
	}
	for _, r := range e.regions.all() {
		if r.life == lasting || needed[r] {
			continue
		}
		r.emptyTensors()
		e.regions.remove(r)
		if r.life == held {
			errs = append(errs, e.mem.Free(r.block))
		}
	}
	return errors.Join(append(errs, e.inner.Free())...)
}

// evacuate points the tensors that roots refer to at copies in Go's heap, unless their blocks
// outlive longest. Tensors that shared a block share the copy. It needs the lock.
func (e *Engine) evacuate(roots []any, longest life) (err error) {
	copies := map[*region]memory{}
	walker.Walk(roots, func(address uintptr, t *tensor.Dense) {
		r := e.regions.at(address)
		switch {
		case t == nil || r != nil && r.life > longest:
		case r != nil:
			if copies[r] == nil {
				// If the allocator has closed or the pool is paused, there is nothing to read.
				if _, lost := e.view(r.block); lost != nil {
					err = fmt.Errorf("gorgonia: the data of a tensor is lost: %w", lost)
					empty(t)
					return
				}
				copies[r] = slices.Clone(r.memory)
			}
			setData(t, copies[r][address-r.Uintptr():][:t.MemSize()], tensor.StdEng{})
		default:
			e.detach(t)
		}
	})
	return err
}
