package gorgonia

import (
	"fmt"

	G "gorgonia.org/gorgonia"

	"github.com/segalloc/segalloc/alloc"
)

// Solver is one of Gorgonia's solvers, or one of yours, whose state outlives each step.
type Solver struct {
	engine *Engine
	inner  G.Solver
}

var _ G.Solver = (*Solver)(nil)

// NewSolver wraps s. A solver with state that runs unwrapped inside a step goes on to use freed memory.
//
// At the end of each step the engine reads all that s refers to, through pointers, interfaces, slices
// and maps, so none of that may change meanwhile. It does not see into closures or channels.
func (e *Engine) NewSolver(s G.Solver) (*Solver, error) {
	if isNil(s) {
		return nil, fmt.Errorf("gorgonia: %w: no solver", alloc.ErrInvalid)
	}
	wrapped := &Solver{engine: e, inner: s}
	if err := e.hold(wrapped); err != nil {
		return nil, err
	}
	return wrapped, nil
}

// Step updates the weights. It must be called inside [Engine.Step], and does not begin if that has run
// out of memory. If memory runs out once it has begun, it makes the whole update and returns nil, and Engine.Step fails.
func (s *Solver) Step(model []G.ValueGrad) error {
	if err := s.engine.checkHolds(s, "solver"); err != nil {
		return err
	}
	st, err := s.engine.inStep("Solver.Step")
	if err != nil {
		return err
	}
	if _, err := gradients(model); err != nil {
		return err
	}
	return s.engine.unstoppably(st, func() error { return s.inner.Step(model) })
}

// Close moves the solver's state to Go's heap, and frees its blocks.
func (s *Solver) Close() error {
	return s.engine.release(s)
}

func (s *Solver) endStep(bool) {}
func (s *Solver) roots() []any { return []any{s.inner} }
