package gorgonia

import "gorgonia.org/tensor"

// The standard engine makes the results of these operations itself, in Go's heap.

// withDestination adds a destination in the allocator to the options of a comparison with t, if it would make one.
func (e *Engine) withDestination(t tensor.Tensor, options []tensor.FuncOpt) []tensor.FuncOpt {
	o := tensor.ParseFuncOpts(options...)
	if given, _ := o.IncrReuse(); given != nil || !o.Safe() || !isPlainDense(t) {
		return options
	}
	dt := tensor.Bool
	if o.Same() {
		dt = t.Dtype()
	}
	return append([]tensor.FuncOpt{tensor.WithReuse(tensor.NewDense(dt, t.Shape(), tensor.WithEngine(e)))}, options...)
}

// isPlainDense reports whether t is dense, has more than one element, is in row order and holds no pointers.
func isPlainDense(t tensor.Tensor) bool {
	d, ok := t.(*tensor.Dense)
	return ok && d != nil && d.Size() > 1 && !d.RequiresIterator() && d.DataOrder() == 0 && checkDtype(d.Dtype()) == nil
}

// copyToBlock returns a new tensor's copy in the allocator, for operations that take no destination.
func (e *Engine) copyToBlock(t tensor.Tensor, err error) (tensor.Tensor, error) {
	if err == nil && isPlainDense(t) {
		tensor.WithEngine(e)(t)
		t = t.Clone().(*tensor.Dense)
	}
	return t, err
}

// Sum implements [tensor.Sumer].
func (e *Engine) Sum(a tensor.Tensor, along ...int) (tensor.Tensor, error) {
	return e.copyToBlock(e.standard.Sum(a, along...))
}

// Lt implements [tensor.Lter].
func (e *Engine) Lt(a, b tensor.Tensor, options ...tensor.FuncOpt) (tensor.Tensor, error) {
	return e.standard.Lt(a, b, e.withDestination(a, options)...)
}

// LtScalar implements [tensor.Lter].
func (e *Engine) LtScalar(a tensor.Tensor, b any, left bool, options ...tensor.FuncOpt) (tensor.Tensor, error) {
	return e.standard.LtScalar(a, b, left, e.withDestination(a, options)...)
}

// Lte implements [tensor.Lteer].
func (e *Engine) Lte(a, b tensor.Tensor, options ...tensor.FuncOpt) (tensor.Tensor, error) {
	return e.standard.Lte(a, b, e.withDestination(a, options)...)
}

// LteScalar implements [tensor.Lteer].
func (e *Engine) LteScalar(a tensor.Tensor, b any, left bool, options ...tensor.FuncOpt) (tensor.Tensor, error) {
	return e.standard.LteScalar(a, b, left, e.withDestination(a, options)...)
}

// Gt implements [tensor.Gter].
func (e *Engine) Gt(a, b tensor.Tensor, options ...tensor.FuncOpt) (tensor.Tensor, error) {
	return e.standard.Gt(a, b, e.withDestination(a, options)...)
}

// GtScalar implements [tensor.Gter].
func (e *Engine) GtScalar(a tensor.Tensor, b any, left bool, options ...tensor.FuncOpt) (tensor.Tensor, error) {
	return e.standard.GtScalar(a, b, left, e.withDestination(a, options)...)
}

// Gte implements [tensor.Gteer].
func (e *Engine) Gte(a, b tensor.Tensor, options ...tensor.FuncOpt) (tensor.Tensor, error) {
	return e.standard.Gte(a, b, e.withDestination(a, options)...)
}

// GteScalar implements [tensor.Gteer].
func (e *Engine) GteScalar(a tensor.Tensor, b any, left bool, options ...tensor.FuncOpt) (tensor.Tensor, error) {
	return e.standard.GteScalar(a, b, left, e.withDestination(a, options)...)
}

// ElEq implements [tensor.ElEqer].
func (e *Engine) ElEq(a, b tensor.Tensor, options ...tensor.FuncOpt) (tensor.Tensor, error) {
	return e.standard.ElEq(a, b, e.withDestination(a, options)...)
}

// EqScalar implements [tensor.ElEqer].
func (e *Engine) EqScalar(a tensor.Tensor, b any, left bool, options ...tensor.FuncOpt) (tensor.Tensor, error) {
	return e.standard.EqScalar(a, b, left, e.withDestination(a, options)...)
}

// ElNe implements [tensor.ElEqer].
func (e *Engine) ElNe(a, b tensor.Tensor, options ...tensor.FuncOpt) (tensor.Tensor, error) {
	return e.standard.ElNe(a, b, e.withDestination(a, options)...)
}

// NeScalar implements [tensor.ElEqer].
func (e *Engine) NeScalar(a tensor.Tensor, b any, left bool, options ...tensor.FuncOpt) (tensor.Tensor, error) {
	return e.standard.NeScalar(a, b, left, e.withDestination(a, options)...)
}
