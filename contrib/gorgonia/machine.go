package gorgonia

import (
	"errors"
	"fmt"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/contrib/gorgonia/internal/tape"
)

// Machine is Gorgonia's tape machine, with its results in an engine's blocks.
//
// When a step ends it is reset, and the nodes that it computed lose their tensors; scalars, such as a loss, stay.
// When a step fails, the gradients that [G.BindDualValues] has added up are zeroed, so it can be taken again.
type Machine struct {
	engine          *Engine
	graph           *G.ExprGraph
	tape            *tape.Machine
	registersFilled bool // the registers have their tensors
	ran             bool // in this step
}

var _ G.VM = (*Machine)(nil)

// NewMachine is [G.NewTapeMachine] on this engine. It moves no value: see [Engine.Adopt].
// It refuses a graph with an element type that holds pointers.
//
// Close a machine that you no longer use. NewMachine fails if machines or solvers made at 16 other steps are still open.
func (e *Engine) NewMachine(g *G.ExprGraph, options ...G.VMOpt) (*Machine, error) {
	if err := e.locked(func() error { return nil }); err != nil {
		return nil, err
	}
	if g == nil {
		return nil, fmt.Errorf("gorgonia: %w: no graph", alloc.ErrInvalid)
	}
	for _, n := range g.AllNodes() {
		if dt, ok := tape.Dtype(n); ok {
			if err := checkDtype(dt); err != nil {
				return nil, fmt.Errorf("node %s: %w", n.Name(), err)
			}
		}
	}
	m := &Machine{engine: e, graph: g}
	defer m.lend()() // compiling sets the engine of every value
	var err error
	if m.tape, err = tape.New(g, e, options); errors.Is(err, errors.ErrUnsupported) {
		return nil, fmt.Errorf("gorgonia: %w", err)
	} else if err != nil {
		return nil, fmt.Errorf("gorgonia: %w: %w", alloc.ErrInvalid, err)
	}
	if err := e.hold(m); err != nil {
		return nil, err
	}
	return m, nil
}

// lend gives the engine to the graph's inputs, constants and accumulated gradients, so that what is computed from
// them is in blocks wherever they are. It returns a function that takes the engine from every tensor of the graph.
func (m *Machine) lend() (takeBack func()) {
	var operands []any
	for _, n := range m.graph.AllNodes() {
		if !tape.Computed(n) {
			operands = append(operands, n.Value(), tape.Accumulated(n))
		}
	}
	takeFrom := m.engine.lend(operands)
	return func() { takeFrom(m.roots()) }
}

// trackValues records the nodes' tensors that are in the step's blocks, so that they are emptied when those are freed.
// An older block records none, since a graph may make a new view of it at every step. It needs the lock.
func (m *Machine) trackValues() {
	for _, n := range m.graph.AllNodes() {
		for _, v := range [...]G.Value{n.Value(), tape.Accumulated(n)} {
			t, ok := v.(*tensor.Dense)
			if !ok || t.MemSize() == 0 {
				continue
			}
			if r := m.engine.regions.at(t.Uintptr()); r != nil && r.life == ofStep {
				r.track(t)
			}
		}
	}
}

// newRegister returns zeroes for the machine to compute into. Results take the engine of such a tensor too.
func (m *Machine) newRegister(dt tensor.Dtype, shape ...int) (*tensor.Dense, error) {
	t, err := m.engine.NewTensor(dt, shape...)
	if err == nil {
		tensor.WithEngine(m.engine)(t)
	}
	return t, err
}

// RunAll runs the graph. It must be called inside a step. If memory runs out, the error matches [alloc.ErrOutOfMemory].
func (m *Machine) RunAll() error {
	const what = "Machine.RunAll"
	e := m.engine
	if err := e.checkHolds(m, "machine"); err != nil {
		return err
	}
	st, err := e.inStep(what)
	if err != nil {
		return err
	}
	var copies []any
	for _, n := range m.graph.AllNodes() {
		if t, ok := n.Value().(*tensor.Dense); ok && !tape.Computed(n) && t.MemSize() == 0 {
			return fmt.Errorf("gorgonia: %w: the value of %s is empty, or has been freed", alloc.ErrInvalid, n.Name())
		}
		if tape.Reads(n) {
			copies = append(copies, n.Op())
		}
	}
	if !m.registersFilled {
		if err := m.tape.FillRegisters(m.newRegister); err != nil {
			return err
		}
		m.registersFilled = true
	}
	defer m.lend()()
	m.ran = true
	err = e.withHeapFallback(st, m.tape.RunAll)
	_, spill := e.inStep(what)
	return errors.Join(err, spill, e.locked(func() error {
		m.trackValues()
		// What G.Read copies is the caller's, who may keep it or its data for any time.
		return e.evacuate(copies, ofStep)
	}))
}

// Reset lets RunAll run again within a step. It frees nothing.
func (m *Machine) Reset() {
	m.tape.Reset()
	m.registersFilled = false
}

// Close ends the machine. The tensors that its graph still refers to move to Go's heap, unless they are lasting.
func (m *Machine) Close() error {
	return errors.Join(m.engine.release(m), m.tape.Close())
}

func (m *Machine) endStep(failed bool) {
	ran := m.ran
	m.ran = false
	m.Reset()
	for _, n := range m.graph.AllNodes() {
		if tape.Computed(n) {
			tape.Unbind(n)
		} else if sum := tape.Accumulated(n); failed && ran && sum != nil {
			G.ZeroValue(sum)
		}
	}
}

func (m *Machine) roots() []any {
	roots := make([]any, 0, 3*len(m.graph.AllNodes()))
	for _, n := range m.graph.AllNodes() {
		roots = append(roots, n.Value(), tape.Accumulated(n), n.Op()) // G.Read's destination is in its operation
	}
	return roots
}
