// Package tape is all that depends on unexported fields of Gorgonia's tape machine and nodes.
//
// The machine makes the result of every matrix product and broadcast in Go's heap, whatever its engine,
// unless it finds a tensor in the register. No exported call puts one there, and none takes a
// value from a node safely. [New] checks each field by name and type, and refuses a version where one differs.
package tape

import (
	"errors"
	"fmt"
	"reflect"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

var errLayout = fmt.Errorf("%w: this version of Gorgonia is not laid out as v0.9.18 is", errors.ErrUnsupported)

// seedable lists the operations that make their result in Go's heap if their register is
// empty, and compute the same into a tensor of zeroes if it is not.
var seedable = []string{"*gorgonia.softmaxOp", "*gorgonia.softmaxDiffOp", "gorgonia.im2colOp", "gorgonia.col2imOp"}

// Machine is a tape machine whose registers can be filled.
type Machine struct {
	G.VM
	registers *[]G.Value
	deferred  *[]func() error
	seeds     map[int]*G.Node
	order     []int // the keys of seeds, as the program first writes them
}

// New compiles g for a machine on the given engine.
func New(g *G.ExprGraph, e tensor.Engine, options []G.VMOpt) (_ *Machine, err error) {
	defer func() {
		if p := recover(); p != nil { // that is how Gorgonia reports a bad graph or option
			err = fmt.Errorf("compiling the graph: %v", p)
		}
	}()
	vm := G.NewTapeMachine(g, append(slices.Clone(options), G.WithEngine(e))...)
	m := &Machine{VM: vm, registers: field[[]G.Value](vm, "cpumem"), deferred: field[[]func() error](vm, "closureQueue"), seeds: map[int]*G.Node{}}
	program := reflect.ValueOf(vm.Prog()).Elem().FieldByName("instructions")
	if m.registers == nil || m.deferred == nil || bound(new(G.Node)) == nil || program.Kind() != reflect.Slice {
		return nil, errLayout
	}
	written := map[int]bool{}
	for i := range program.Len() {
		instruction := reflect.Indirect(program.Index(i).Elem())
		register, ok := number(instruction, "writeTo", "id")
		if !ok || written[register] {
			continue
		}
		written[register] = true
		id, ok := number(instruction, "id")
		if !ok {
			continue
		}
		n := vm.Prog().Graph().Node(int64(id)).(*G.Node)
		if !n.Shape().IsScalar() && (instruction.Type().Name() == "alloc" || slices.Contains(seedable, fmt.Sprintf("%T", n.Op()))) {
			m.seeds[register], m.order = n, append(m.order, register)
		}
	}
	return m, nil
}

// FillRegisters fills the registers whose tensors the machine would otherwise make.
func (m *Machine) FillRegisters(zeroes func(tensor.Dtype, ...int) (*tensor.Dense, error)) error {
	for _, register := range m.order {
		n := m.seeds[register]
		t, err := zeroes(n.Dtype(), n.Shape()...)
		if err != nil {
			return err
		}
		(*m.registers)[register] = t
	}
	return nil
}

// Reset also drops the additions that a run put off to its end. Gorgonia would
// repeat them at each later run, with the tensors of the run that queued them.
func (m *Machine) Reset() {
	m.VM.Reset()
	*m.deferred = nil
}

// field returns the address of a field of the struct that p points to, or nil if it has no such field of type T.
func field[T any](p any, name string) *T {
	f := reflect.ValueOf(p).Elem().FieldByName(name)
	if !f.IsValid() || f.Type() != reflect.TypeFor[T]() {
		return nil
	}
	return (*T)(f.Addr().UnsafePointer())
}

// number reads the integer at a path of fields, if there is one.
func number(v reflect.Value, path ...string) (int, bool) {
	for _, name := range path {
		if v.Kind() != reflect.Struct {
			return 0, false
		}
		v = v.FieldByName(name)
	}
	if !v.CanInt() {
		return 0, false
	}
	return int(v.Int()), true
}
