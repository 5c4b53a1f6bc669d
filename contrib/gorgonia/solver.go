package gorgonia

import (
	"fmt"

	G "gorgonia.org/gorgonia"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/contrib/gorgonia/internal/tape"
)

// Solver is one of Gorgonia's solvers, or one of yours, whose state outlives each step.
type Solver struct {
	engine *Engine
	inner  G.Solver
}

var _ G.Solver = (*Solver)(nil)

// NewSolver wraps s. One of Gorgonia's solvers then computes in blocks; unwrapped, it computes in Go's heap.
// A solver of any other type computes in Go's heap either way. Wrapped, it may keep its gradients, which are moved there first.
//
// At the end of each step the engine reads all that s refers to, through pointers, interfaces, slices
// and maps, so none of that may change meanwhile. It does not see into closures or channels.
//
// Close a solver that you no longer use. NewSolver fails if machines or solvers made at 16 other steps are still open.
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
	grads, err := gradients(model)
	if err != nil {
		return err
	}
	if hasVisibleState(s.inner) {
		roots := s.roots()
		for i, weight := range model {
			roots = append(roots, weight.Value(), grads[i])
		}
		takeBack := s.engine.lend(roots)
		defer takeBack(roots)
	} else if err := s.evacuateGradients(model, grads); err != nil {
		return err
	}
	return s.engine.withHeapFallback(st, func() error { return s.inner.Step(model) })
}

// hasVisibleState reports whether the engine is sure to find every tensor that s keeps.
// A type that is not Gorgonia's may keep one in a closure, a channel or a global variable.
func hasVisibleState(s G.Solver) bool {
	switch s.(type) {
	case *G.VanillaSolver, *G.Momentum, *G.AdamSolver, *G.AdamW, *G.RMSPropSolver, *G.AdaGradSolver, *G.BarzilaiBorweinSolver:
		return true
	default:
		return false
	}
}

// evacuateGradients moves the gradients that would be freed with the step to Go's heap,
// so that the solver may keep them, or slices of their data, where the engine cannot see.
func (s *Solver) evacuateGradients(model []G.ValueGrad, grads []G.Value) error {
	var roots []any
	for i, weight := range model {
		// The graph holds an accumulated gradient from step to step.
		if n, ok := weight.(*G.Node); !ok || tape.Accumulated(n) == nil {
			roots = append(roots, grads[i])
		}
	}
	return s.engine.locked(func() error { return s.engine.evacuate(roots, ofStep) })
}

// Close moves the solver's state to Go's heap, and frees its blocks.
func (s *Solver) Close() error {
	return s.engine.release(s)
}

func (s *Solver) endStep(bool) {}
func (s *Solver) roots() []any { return []any{s.inner} }
