package gorgonia

import (
	"errors"
	"fmt"
	"math"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// NewTensor returns a tensor of zeroes, which is the step's if there is one, and lasting if not.
// It has the standard engine, so what you compute from it is in Go's heap.
// An element type that holds pointers, such as strings, gets an error that matches [errors.ErrUnsupported].
func (e *Engine) NewTensor(dt tensor.Dtype, shape ...int) (*tensor.Dense, error) {
	if err := checkDtype(dt); err != nil {
		return nil, err
	}
	size := device.Size(dt.Size())
	for _, n := range shape {
		if n <= 0 || size > math.MaxInt/device.Size(n) {
			return nil, fmt.Errorf("gorgonia: %w: shape %v", alloc.ErrInvalid, shape)
		}
		size *= device.Size(n)
	}
	r, err := e.allocate(size)
	if err != nil {
		return nil, err
	}
	t := tensor.NewDense(dt, shape, tensor.FromMemory(r.Uintptr(), r.MemSize()))
	return t, e.locked(func() error {
		r.track(t)
		return nil
	})
}

// Adopt moves the values of nodes, such as a model's weights, into lasting blocks. The tensors stay
// the same objects, but slices and views of their old data no longer follow them. Scalars stay where they are.
// After an error, each value is intact, in one place or the other.
//
// An adopted tensor lasts until [Engine.Free]. So that a loop cannot leak them, Adopt fails and changes nothing if
// a node has two adopted tensors that were replaced and not freed, or if tensors adopted at 16 other steps are not freed.
// The time after a step counts with that step, and the time before the first step counts as one step,
// so a program can set up any number of models at once. A batch needs no adopting.
func (e *Engine) Adopt(nodes ...*G.Node) error {
	var dense []*G.Node
	for _, n := range nodes {
		if n == nil || isNil(n.Value()) {
			return fmt.Errorf("gorgonia: %w: a node to adopt has no value", alloc.ErrInvalid)
		}
		if _, ok := n.Value().(G.Scalar); ok {
			continue
		}
		if t, ok := n.Value().(*tensor.Dense); !ok || t.IsView() || t.MemSize() == 0 {
			return fmt.Errorf("gorgonia: %w: the value of %s is a view, is not dense, or has been freed", alloc.ErrInvalid, n.Name())
		}
		dense = append(dense, n)
	}
	if err := e.locked(func() error { return e.checkAdoptionGrowth(dense) }); err != nil {
		return err
	}
	for _, n := range dense {
		t := n.Value().(*tensor.Dense)
		err := e.adopt(n, t)
		if errors.Is(err, errOutside) {
			if err = e.move(t); err == nil {
				err = e.adopt(n, t)
			}
		}
		if err != nil {
			return fmt.Errorf("adopting %s: %w", n.Name(), err)
		}
	}
	return nil
}

// adopt keeps t, and records that it is the value of n.
func (e *Engine) adopt(n *G.Node, t *tensor.Dense) error {
	return e.withRegion(t, func(r *region) error {
		if r.adopter == nil {
			r.adoptedAt = e.steps
		}
		r.adopter = n
		return e.keep(r, t)
	})
}

// move copies t's data to a new block, and points t at that.
func (e *Engine) move(t *tensor.Dense) error {
	if err := checkDtype(t.Dtype()); err != nil {
		return err
	}
	r, err := e.allocate(device.Size(t.MemSize()))
	if err != nil {
		return err
	}
	copy(r.memory, bytesOf(t))
	setData(t, r.memory, tensor.StdEng{})
	return nil
}

// Keep makes the block of a tensor, or of a view, lasting: it lives until Free or Close.
// A tensor in Go's heap, such as a clone of a weight or the copy that [G.Read] makes, needs no keeping and is refused.
func (e *Engine) Keep(t tensor.Memory) error {
	return e.withRegion(t, func(r *region) error { return e.keep(r, t) })
}

// keep makes r, which holds t, lasting. What is then computed from t is in Go's heap. It needs the lock.
func (e *Engine) keep(r *region, t tensor.Memory) error {
	if dense, ok := t.(*tensor.Dense); ok {
		r.track(dense)
		e.detach(dense)
	}
	return e.prolong(r, lasting)
}

// prolong gives r a longer life. It needs the lock.
func (e *Engine) prolong(r *region, to life) error {
	if r.life >= to {
		return nil
	}
	if r.life == ofStep {
		if err := e.inner.Keep(r.block); err != nil {
			return err
		}
	}
	r.life = to
	return e.mem.SetLabel(r.block, labels[to])
}

// Block returns the memory under a tensor, for copies and collectives; for a view, from its first
// element to its last. It stays the engine's: do not free it, and wait for such work before Gorgonia uses the tensor again.
func (e *Engine) Block(t tensor.Memory) (block alloc.Block, err error) {
	err = e.withRegion(t, func(r *region) (err error) {
		block, err = r.block.Slice(device.Size(t.Uintptr()-r.Uintptr()), device.Size(t.MemSize()))
		return err
	})
	return block, err
}
