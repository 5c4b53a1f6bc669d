package monitor

import (
	"slices"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
)

// Target is a target whose calls the monitor checks.
type Target struct {
	dev   *Device
	name  string
	inner hooks.Target
	calls atomic.Int32 // in progress

	// Guarded by Device.mu.
	held           map[hooks.Handle]*registration // by the monitor's handles, since a target's need not differ
	handles        hooks.Handle
	callsToFailure int  // calls until the one that is made to fail; 0 for never
	failed         bool // a registration has failed
	revoked, ended bool
}

type registration struct {
	mapping *Mapping // nil for a span
	span    []*Mapping
	handle  hooks.Handle // the target's
}

// NewTarget returns a monitor of t. Of those made while the faults are on, some have one call fail.
// None has two: a deregistration that fails for good is left to NCCL's abort, which can crash.
func (d *Device) NewTarget(name string, t hooks.Target) *Target {
	r := &Target{dev: d, name: name, inner: t, held: map[hooks.Handle]*registration{}}
	if d.Faults.oneIn(5) {
		r.callsToFailure = 1 + d.Faults.intN(4<<d.Faults.intN(7))
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.targets[r] = true
	return r
}

// enter begins one of the calls that must be made one at a time. It reports whether to pass it on.
func (r *Target) enter(what string) bool {
	if r.calls.Add(1) > 1 {
		r.dev.found(Violation, "%s is called on %q while another call is in progress", what, r.name)
		return false
	}
	return r.alive(what)
}

func (r *Target) leave() { r.calls.Add(-1) }

func (r *Target) alive(what string) bool {
	r.dev.mu.Lock()
	defer r.dev.mu.Unlock()
	if r.ended {
		r.dev.found(Violation, "rule 4: %s is called on %q after it has ended", what, r.name)
	}
	return !r.ended
}

// inject stalls or fails a call.
func (r *Target) inject(kind Fault) error {
	d := r.dev
	d.Faults.stall(TargetStall, 100)
	d.mu.Lock()
	defer d.mu.Unlock()
	if r.callsToFailure--; r.callsToFailure != 0 || !d.Faults.On.Load() {
		return nil
	}
	d.Faults.count(kind)
	return ErrRefused
}

// Register implements [hooks.Target].
func (r *Target) Register(seg alloc.Segment) (_ hooks.Handle, err error) {
	d := r.dev
	defer r.leave()
	if !r.enter("Register") {
		return 0, errStopped
	}
	reg := &registration{mapping: r.claim(seg)}
	if reg.mapping == nil {
		return 0, errStopped
	}
	if err = r.inject(RegisterFailure); err == nil {
		reg.handle, err = r.inner.Register(seg)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if err != nil {
		r.failed = true
		delete(reg.mapping.holders, r)
		return 0, err
	}
	r.handles++
	r.held[r.handles] = reg
	return r.handles, nil
}

// claim makes r a holder of the mapping that seg is, and returns that; or nil if it must not be.
func (r *Target) claim(seg alloc.Segment) *Mapping {
	d := r.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	switch e, ok := d.mappings.Get(seg.Addr); {
	case !ok || e.Size != seg.Size || e.Value.host || e.Value.evicted:
		d.found(Violation, "rule 1: %q is given %v, which is not one mapping of its device's memory", r.name, seg)
	case e.Value.holders[r]:
		d.found(Violation, "rule 1: %q is given %v twice", r.name, seg)
	default:
		e.Value.holders[r] = true
		return e.Value
	}
	return nil
}

// Deregister implements [hooks.Target].
func (r *Target) Deregister(h hooks.Handle) error {
	d := r.dev
	defer r.leave()
	if !r.enter("Deregister") {
		return errStopped
	}
	d.mu.Lock()
	reg := r.held[h]
	if reg != nil && reg.span != nil {
		d.mu.Unlock()
		return r.deregisterSpan(h, reg)
	}
	inSpan := reg != nil && r.anySpan(func(span []*Mapping) bool { return slices.Contains(span, reg.mapping) })
	inUse := reg != nil && !r.revoked && slices.ContainsFunc(reg.mapping.running(), func(a access) bool { return a.by == r })
	d.mu.Unlock()
	if reg == nil {
		d.found(Violation, "%q is asked to deregister what it does not hold", r.name)
		return errStopped
	}
	if inSpan {
		d.found(Violation, "rule 2: %v is deregistered from %q before a span that includes it", reg.mapping, r.name)
	}
	if inUse {
		d.found(Violation, "%v is deregistered from %q under a collective that has neither finished nor been revoked", reg.mapping, r.name)
	}
	err := r.inject(DeregisterFailure)
	if err == nil {
		err = r.inner.Deregister(reg.handle)
	}
	if err == nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(r.held, h)
		delete(reg.mapping.holders, r)
	}
	return err
}

// Holds reports whether all the n bytes at p are inside registrations, of the memory that is there now.
func (r *Target) Holds(p device.Ptr, n device.Size) bool {
	r.dev.mu.Lock()
	defer r.dev.mu.Unlock()
	under := r.dev.under(p, n)
	return under != nil && !slices.ContainsFunc(under, func(m *Mapping) bool { return !m.holders[r] })
}

// Failed reports whether a registration has failed.
func (r *Target) Failed() bool {
	r.dev.mu.Lock()
	defer r.dev.mu.Unlock()
	return r.failed
}

// Ended reports whether the target has had its last call.
func (r *Target) Ended() bool {
	r.dev.mu.Lock()
	defer r.dev.mu.Unlock()
	return r.ended
}

// End says that the target is not to be called again. What it still holds has leaked.
func (r *Target) End() {
	r.dev.mu.Lock()
	defer r.dev.mu.Unlock()
	r.end(true)
}

// end drops the target's registrations, and reports them as leaked if leaks is set. It needs Device.mu.
func (r *Target) end(leaks bool) {
	for _, reg := range r.held {
		if reg.span != nil { // Its segments are registered too, and are reported.
			continue
		}
		if delete(reg.mapping.holders, r); leaks {
			r.dev.found(LeakedRegistration, "rule 4: %q has ended with %v registered", r.name, reg.mapping)
		}
	}
	clear(r.held)
	r.ended = true
	delete(r.dev.targets, r)
}

// EndTargets ends the targets that have not ended yet.
func (d *Device) EndTargets() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for r := range d.targets {
		r.end(true)
	}
}
