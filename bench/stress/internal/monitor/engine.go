package monitor

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/hooks"
)

// Engine is a rank of a communicator whose calls the monitor checks. The engine inside gets the device's own streams.
type Engine struct {
	comm.Engine
	Target   *Target
	Launches atomic.Int64 // that have reached the engine inside
	Stopping atomic.Bool  // its last call has begun
	NoSpans  bool         // it hides that the engine inside takes spans

	revoking    context.Context
	revoke      context.CancelFunc
	irrevocable atomic.Bool // so what is registered under unfinished work is left to its abort
}

// NewEngine returns a monitor of e.
func (d *Device) NewEngine(name string, e comm.Engine) *Engine {
	w := &Engine{Engine: e, Target: d.NewTarget(name, e)}
	w.revoking, w.revoke = context.WithCancel(context.Background())
	return w
}

// Register implements [comm.Engine].
func (e *Engine) Register(seg alloc.Segment) (hooks.Handle, error) { return e.Target.Register(seg) }

// Deregister implements [comm.Engine].
func (e *Engine) Deregister(h hooks.Handle) error { return e.Target.Deregister(h) }

// Features implements [comm.Featured].
func (e *Engine) Features() (f comm.Features) {
	if featured, ok := e.Engine.(comm.Featured); ok {
		f = featured.Features()
	}
	if abandon := f.Abandon; abandon != nil {
		f.Abandon = func() (leaked bool, err error) {
			err = e.last("Abandon", func() error { leaked, err = abandon(); return err })
			return leaked, err
		}
	}
	inner := f.RegisterSpan
	f.RegisterSpan = nil
	if inner != nil && !e.NoSpans {
		f.RegisterSpan = func(segments []alloc.Segment) (hooks.Handle, error) { return e.Target.registerSpan(segments, inner) }
	}
	return f
}

// Launch implements [comm.Engine]. It takes the group to register all its blocks.
func (e *Engine) Launch(ctx context.Context, l comm.Launch) error {
	r, s := e.Target, l.Stream.(*Stream)
	defer r.leave()
	if !r.enter("Launch") {
		return errStopped
	}
	if r.Failed() {
		r.dev.found(Violation, "rule 5: %q runs a collective after a registration has failed", r.name)
		return errStopped
	}
	var spans []span
	for _, t := range l.Tasks {
		spans = append(spans, span{t.Send.Ptr, t.Send.Size, false}, span{t.Recv.Ptr, t.Recv.Size, true})
	}
	for _, sp := range spans {
		switch {
		case sp.size == 0:
		case !r.Holds(sp.start, sp.size):
			r.dev.found(Violation, "rule 1: %q runs a collective on %v at %v, which it has not registered", r.name, sp.size, sp.start)
			return errStopped
		case len(r.dev.MappingsOf(sp.start, sp.size)) > 1 && !r.holdsInOneSpan(sp.start, sp.size):
			r.dev.found(Violation, "rule 5: %q runs a collective on %v at %v, which spans several registrations", r.name, sp.size, sp.start)
			return errStopped
		}
	}
	l.Stream = s.inner
	return r.dev.launchAtBarrier(e.revoking, func() error {
		if err := s.note(r, spans...); err != nil {
			return err
		}
		e.Launches.Add(1)
		return e.Engine.Launch(ctx, l)
	})
}

// Revoke implements [comm.Engine].
func (e *Engine) Revoke() error {
	r := e.Target
	if !r.alive("Revoke") {
		return errStopped
	}
	e.revoke()
	r.dev.Faults.stall(TargetStall, 4)
	err := e.Engine.Revoke()
	e.irrevocable.Store(errors.Is(err, errors.ErrUnsupported))
	r.dev.mu.Lock()
	defer r.dev.mu.Unlock()
	r.revoked = err == nil
	return err
}

// last makes the last call.
func (e *Engine) last(what string, f func() error) error {
	r := e.Target
	defer r.leave()
	if !r.enter(what) {
		return errStopped
	}
	e.Stopping.Store(true)
	err := f()
	r.dev.mu.Lock()
	defer r.dev.mu.Unlock()
	r.end(!e.irrevocable.Load())
	return err
}

// Abort implements [comm.Engine].
func (e *Engine) Abort() error { return e.last("Abort", e.Engine.Abort) }

// Close implements [comm.Engine].
func (e *Engine) Close() error { return e.last("Close", e.Engine.Close) }
