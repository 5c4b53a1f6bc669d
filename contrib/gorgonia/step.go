package gorgonia

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/alloc"
)

// step is the state of one call to Step. The engine's lock guards it.
type step struct {
	heapFallbacks int      // how many calls are under way that a panic must not end
	err           error    // why one of them had to go on in Go's heap
	spilled       []memory // package tensor takes an address, so these need a reference meanwhile
}

// spill returns Go's memory in place of the allocator's, and fails the step.
func (st *step) spill(size int64, why error) memory {
	if st.err == nil {
		st.err = why
	}
	m := make(memory, size)
	st.spilled = append(st.spilled, m)
	return m
}

// Step calls f, and then frees the blocks that were made meanwhile, but for those that were kept or that
// a [Machine] or a [Solver] still needs. It does so however f ends. Steps do not nest or overlap.
// A node's value or a tensor from NewTensor is left without data when its block is freed.
//
// If memory runs out, the error matches [alloc.ErrOutOfMemory], and the engine can take another step.
// Package tensor's panic is recovered on f's goroutine only.
func (e *Engine) Step(f func() error) (err error) {
	if err := e.locked(func() error {
		if f == nil {
			return fmt.Errorf("gorgonia: %w: no function for the step", alloc.ErrInvalid)
		}
		if e.step != nil {
			return fmt.Errorf("gorgonia: %w: a step is under way", alloc.ErrInvalid)
		}
		e.step = new(step)
		e.steps++
		return nil
	}); err != nil {
		return err
	}
	defer func() {
		p := recover()
		if failure, ok := p.(engineError); ok {
			p, err = nil, failure.error
		}
		err = e.endStep(err, p != nil)
		if p != nil {
			panic(p)
		}
	}()
	return f()
}

// endStep frees the step's blocks, and returns its error, of which err is the caller's part.
func (e *Engine) endStep(err error, panicked bool) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if spill := e.step.err; spill != nil && !errors.Is(err, spill) {
		err = errors.Join(err, spill)
	}
	e.step = nil
	for h := range e.holders {
		h.endStep(err != nil || panicked)
	}
	if sweepErr := e.sweep(); sweepErr != nil {
		return errors.Join(err, sweepErr)
	}
	return err
}

// inStep returns the step, unless there is none or it has run out of memory. what names the caller.
func (e *Engine) inStep(what string) (st *step, err error) {
	err = e.locked(func() error {
		if st = e.step; st == nil {
			return fmt.Errorf("gorgonia: %w: %s outside Engine.Step", alloc.ErrInvalid, what)
		}
		return st.err
	})
	return st, err
}

// withHeapFallback calls f. Meanwhile Alloc does not fail, and takes from Go's heap if it must.
func (e *Engine) withHeapFallback(st *step, f func() error) error {
	count := func(n int) {
		e.mu.Lock()
		defer e.mu.Unlock()
		st.heapFallbacks += n
	}
	count(1)
	defer count(-1)
	return f()
}
