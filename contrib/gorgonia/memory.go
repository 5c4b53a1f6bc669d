package gorgonia

import (
	"errors"
	"fmt"
	"reflect"

	"gorgonia.org/tensor"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/contrib/gorgonia/internal/reach"
	"github.com/segalloc/segalloc/device"
)

// engineError is an error of the engine's that package tensor may panic with.
type engineError struct{ error }

func (e engineError) Unwrap() error { return e.error }

// NonStdAlloc does nothing. Package tensor calls Alloc only on an engine that has it.
func (e *Engine) NonStdAlloc() {}

// Alloc returns zeroed memory, which is the step's if there is one, and lasting if not. Package tensor
// calls it, and panics if it fails; outside a step, [Engine.NewTensor] is the way to get an error.
func (e *Engine) Alloc(size int64) (tensor.Memory, error) {
	var st *step // if the memory must be found
	failed := false
	err := e.locked(func() error {
		if e.step != nil && e.step.heapFallbacks > 0 && size >= 0 {
			st, failed = e.step, e.step.err != nil
		}
		return nil
	})
	if err == nil && !failed {
		var r *region
		if r, err = e.allocate(device.Size(size)); err == nil {
			return r, nil
		}
	}
	if st == nil {
		return nil, engineError{err}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	return &region{memory: st.spill(size, err)}, nil
}

// allocate returns a zeroed region. It does not hold the lock around the allocator's
// call, since an out-of-memory handler may free tensors.
func (e *Engine) allocate(size device.Size) (*region, error) {
	var r region
	var scope *alloc.Scope
	if err := e.locked(func() error {
		if scope, r.life = e.outer, lasting; e.step != nil {
			scope, r.life = e.inner, ofStep
		}
		return nil
	}); err != nil {
		return nil, err
	}
	// The block joins its scope below, so a step that ends meanwhile cannot free it unseen.
	block, err := e.pool.Alloc(size, e.stream)
	if err != nil {
		return nil, fmt.Errorf("gorgonia: %w", err)
	}
	if size == 0 {
		return &r, nil
	}
	r.block = block
	if r.memory, err = e.view(block); err == nil {
		clear(r.memory)
		err = e.locked(func() error {
			if err := errors.Join(scope.Add(block), e.mem.SetLabel(block, labels[r.life])); err != nil {
				return err
			}
			e.regions.add(&r)
			return nil
		})
	}
	if err != nil {
		return nil, errors.Join(err, e.mem.Free(block))
	}
	return &r, nil
}

// Free frees a tensor's block, or what Alloc returned, before its time. The size is ignored.
// A tensor is left without data. A view of part of a block is refused.
func (e *Engine) Free(mem tensor.Memory, _ int64) error {
	var block alloc.Block
	if err := e.withRegion(mem, func(r *region) error {
		t, isDense := mem.(*tensor.Dense)
		if mem.MemSize() != r.MemSize() || isDense && t.IsView() {
			return fmt.Errorf("gorgonia: %w: cannot free a view", alloc.ErrInvalid)
		}
		if isDense {
			empty(t)
		}
		r.emptyTensors()
		e.regions.remove(r)
		block = r.block
		return nil
	}); err != nil {
		return err
	}
	return e.mem.Free(block)
}

// withRegion calls f, with the lock held, on the region that holds mem, unless mem is empty.
func (e *Engine) withRegion(mem tensor.Memory, f func(*region) error) error {
	return e.locked(func() error {
		if isNil(mem) {
			return fmt.Errorf("gorgonia: %w: no tensor", alloc.ErrInvalid)
		}
		if mem.MemSize() == 0 {
			return fmt.Errorf("gorgonia: %w: the tensor is empty, or has been freed", alloc.ErrInvalid)
		}
		r := e.regions.at(mem.Uintptr())
		if given, ok := mem.(*region); r == nil || ok && given != r {
			return errOutside
		}
		return f(r)
	})
}

var errOutside = fmt.Errorf("gorgonia: %w: the tensor is in no live block of this engine", alloc.ErrInvalid)

func isNil(x any) bool {
	v := reflect.ValueOf(x)
	return !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil()
}

// Memcpy copies one tensor's data to another's. It refuses elements that hold pointers.
func (e *Engine) Memcpy(dst, src tensor.Memory) error {
	if isNil(dst) || isNil(src) {
		return engineError{fmt.Errorf("gorgonia: %w: no memory to copy", alloc.ErrInvalid)}
	}
	if typed, ok := src.(tensor.Dataer); ok && src.MemSize() > 0 {
		t := reflect.TypeOf(typed.Data())
		if t.Kind() == reflect.Slice {
			t = t.Elem()
		}
		if err := checkDtype(tensor.Dtype{Type: t}); err != nil {
			return engineError{err}
		}
	}
	_, rawDst := dst.(*region)
	_, rawSrc := src.(*region)
	if rawDst || rawSrc {
		copy(bytesOf(dst), bytesOf(src))
		return nil
	}
	return e.standard.Memcpy(dst, src)
}

// Memclr zeroes a tensor, or what Alloc returned.
func (e *Engine) Memclr(mem tensor.Memory) {
	if raw, ok := mem.(*region); ok {
		clear(raw.memory)
	} else if !isNil(mem) {
		e.standard.Memclr(mem)
	}
}

func checkDtype(dt tensor.Dtype) error {
	if dt.Type == nil || dt.Size() == 0 {
		return fmt.Errorf("gorgonia: %w: no element type", alloc.ErrInvalid)
	}
	if reach.HasPointers(dt.Type) {
		return fmt.Errorf("gorgonia: %w: a %v holds pointers, which the garbage collector would not see in a block", errors.ErrUnsupported, dt)
	}
	return nil
}
