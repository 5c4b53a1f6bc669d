package monitor

import (
	"slices"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
)

// registerSpan is the monitor of [hooks.SpanTarget.RegisterSpan].
func (r *Target) registerSpan(segments []alloc.Segment, inner func([]alloc.Segment) (hooks.Handle, error)) (_ hooks.Handle, err error) {
	d := r.dev
	defer r.leave()
	if !r.enter("RegisterSpan") {
		return 0, errStopped
	}
	start, last := segments[0].Addr, segments[len(segments)-1]
	size := device.Size(last.Addr.Add(last.Size) - start)
	reg := &registration{span: d.MappingsOf(start, size)}
	if len(reg.span) != len(segments) || !r.Holds(start, size) {
		d.found(Violation, "rule 1: %q is given a span of %v, which are not adjacent segments that it holds", r.name, segments)
		return 0, errStopped
	}
	if err = r.inject(RegisterFailure); err == nil {
		reg.handle, err = inner(segments)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if err != nil {
		r.failed = true
		return 0, err
	}
	r.handles++
	r.held[r.handles] = reg
	return r.handles, nil
}

func (r *Target) deregisterSpan(h hooks.Handle, reg *registration) error {
	err := r.inject(DeregisterFailure)
	if err == nil {
		err = r.inner.Deregister(reg.handle)
	}
	if err == nil {
		r.dev.mu.Lock()
		defer r.dev.mu.Unlock()
		delete(r.held, h)
	}
	return err
}

// anySpan reports whether any span that the target holds passes a test. It needs Device.mu.
func (r *Target) anySpan(is func([]*Mapping) bool) bool {
	for _, reg := range r.held {
		if reg.span != nil && is(reg.span) {
			return true
		}
	}
	return false
}

// holdsInOneSpan reports whether one span has all the mappings under the n bytes at p.
func (r *Target) holdsInOneSpan(p device.Ptr, n device.Size) bool {
	r.dev.mu.Lock()
	defer r.dev.mu.Unlock()
	under := r.dev.under(p, n)
	return r.anySpan(func(span []*Mapping) bool {
		return !slices.ContainsFunc(under, func(m *Mapping) bool { return !slices.Contains(span, m) })
	})
}
