package hooks_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/snapshot"
)

const MiB = device.MiB

var (
	errInjected = errors.New("injected fault")
	shortWaits  = alloc.WithTimeout(50 * time.Millisecond)
)

// world is an allocator on a simulated device, with fake communicators. It sees
// every driver and registration call, and fails the test when one breaks a rule.
type world struct {
	t     *testing.T
	dev   *sim.Device
	alloc *alloc.Allocator
	hooks *hooks.Hooks

	mu    sync.Mutex
	fakes []*fake
	calls []string                // such as "map" and "a register 1"
	fault func(call string) error // may also block
}

func newWorld(t *testing.T, options ...alloc.Option) *world {
	dev, err := sim.Open(sim.Config{Ordinal: 3})
	require.NoError(t, err)
	a, err := alloc.New(dev, options...)
	require.NoError(t, err)
	w := &world{t: t, dev: dev, alloc: a, hooks: hooks.New(a)}
	w.hooks.SetGrace(time.Minute) // so that a slow machine sees the same calls
	dev.Intercept(func(c sim.Call) error {
		if c.Op == sim.OpUnmap || c.Op == sim.OpEvict {
			w.checkUnregistered(c.Ptr)
		}
		if c.Op == sim.OpRestore {
			w.forget(c.Ptr)
		}
		return w.call(string(c.Op))
	})
	t.Cleanup(w.checkNothingLeaks)
	return w
}

func (w *world) call(name string) error {
	w.mu.Lock()
	w.calls = append(w.calls, name)
	fault := w.fault
	w.mu.Unlock()
	if fault == nil {
		return nil
	}
	return fault(name)
}

func (w *world) inject(fault func(call string) error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.fault = fault
}

// failAt makes every call with the prefix fail.
func (w *world) failAt(prefix string) {
	w.inject(func(call string) error {
		if strings.HasPrefix(call, prefix) {
			return errInjected
		}
		return nil
	})
}

// stallAt makes every call with the prefix block, until resume or a revoke.
func (w *world) stallAt(prefix string) (reached <-chan struct{}, resume func()) {
	arrived, gate := make(chan struct{}), make(chan struct{})
	arrive, resume := sync.OnceFunc(func() { close(arrived) }), sync.OnceFunc(func() { close(gate) })
	w.t.Cleanup(resume)
	w.inject(func(call string) error {
		if strings.HasPrefix(call, prefix) {
			arrive()
			<-gate
		} else if strings.HasSuffix(call, " revoke") {
			resume()
		}
		return nil
	})
	return arrived, resume
}

// script returns the calls since it was last called, without those on events.
func (w *world) script() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	calls := slices.DeleteFunc(w.calls, func(call string) bool {
		return strings.HasSuffix(call, "event") || call == string(sim.OpRecord) || call == string(sim.OpQuery)
	})
	w.calls = nil
	return calls
}

func (w *world) checkUnregistered(p device.Ptr) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, f := range w.fakes {
		for _, seg := range f.held {
			if seg.Addr == p && !f.excused {
				w.t.Errorf("rule 2: %v is unmapped while %s has it registered", seg, f.name)
			}
		}
	}
}

// forget allows the segment at p, which is being resumed, to be registered again by those who have let it go.
func (w *world) forget(p device.Ptr) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, f := range w.fakes {
		maps.DeleteFunc(f.seen, func(id snapshot.SegmentID, addr device.Ptr) bool {
			_, held := f.held[hooks.Handle(id)]
			return addr == p && !held
		})
	}
}

// patient is for a call that is to succeed in a world of short waits.
func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func (w *world) checkNothingLeaks() {
	w.inject(nil)
	_ = w.hooks.Close(context.Background()) // it repeats failures that the test has caused
	assert.NoError(w.t, w.alloc.Close())
	assert.Zero(w.t, w.dev.Usage())
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, f := range w.fakes {
		if !f.excused {
			assert.Empty(w.t, f.held, "rule 4: %s has registrations left", f.name)
		}
	}
}

func (w *world) block(size device.Size) alloc.Block {
	b, err := w.alloc.Alloc(size, nil)
	require.NoError(w.t, err)
	return b
}

func (w *world) free(blocks ...alloc.Block) {
	for _, b := range blocks {
		require.NoError(w.t, w.alloc.Free(b))
	}
}

func (w *world) reserved() device.Size { return w.alloc.Stats().ReservedBytes.All.Current }

// fake is a communicator that checks how it is called. world.mu guards its maps and ended.
type fake struct {
	*hooks.Attachment
	world             *world
	name              string
	adopted, noRevoke bool
	excused           bool // it refuses to deregister, so it cannot be clean
	busy, inCall      atomic.Bool

	held  map[hooks.Handle]alloc.Segment
	seen  map[snapshot.SegmentID]device.Ptr
	ended bool
}

// target keeps the fake's methods as a communicator apart from those of its attachment.
type target struct{ f *fake }

func (w *world) attach(name string, setUp ...func(*fake)) *fake {
	return w.attachVia(w.hooks, name, setUp...)
}

func (w *world) attachVia(h *hooks.Hooks, name string, setUp ...func(*fake)) *fake {
	f := &fake{world: w, name: name, held: map[hooks.Handle]alloc.Segment{}, seen: map[snapshot.SegmentID]device.Ptr{}}
	for _, edit := range setUp {
		edit(f)
	}
	w.mu.Lock()
	w.fakes = append(w.fakes, f)
	w.mu.Unlock()
	var err error
	f.Attachment, err = h.Attach(name, target{f})
	assert.NoError(w.t, err)
	return f
}

// do is a call that needs the lock. Its effect runs under world.mu, unless a fault is injected.
func (f *fake) do(call string, effect func()) error {
	w := f.world
	if f.inCall.Swap(true) {
		w.t.Errorf("%s: %s while another call is under way", f.name, call)
	}
	defer f.inCall.Store(false)
	runtime.Gosched()
	err := w.call(f.name + " " + call)
	w.mu.Lock()
	defer w.mu.Unlock()
	if f.ended {
		w.t.Errorf("rule 4: %s: %s after its end", f.name, call)
	}
	if err == nil {
		effect()
	}
	return err
}

func (t target) Register(seg alloc.Segment) (hooks.Handle, error) {
	f, h := t.f, hooks.Handle(seg.ID)
	return h, f.do(fmt.Sprint("register ", seg.ID), func() {
		if f.seen[seg.ID] != 0 || seg.Device != f.world.dev.Info().Ordinal || !f.world.dev.Mapped(seg.Addr, seg.Size) {
			f.world.t.Errorf("rule 1: %s is given %v twice, unmapped, or of another device", f.name, seg)
		}
		f.held[h], f.seen[seg.ID] = seg, seg.Addr
	})
}

func (t target) Deregister(h hooks.Handle) error {
	f := t.f
	return f.do(fmt.Sprint("deregister ", h), func() {
		if seg, ok := f.held[h]; !ok || !f.world.dev.Mapped(seg.Addr, seg.Size) {
			f.world.t.Errorf("rule 2: %s deregisters %d, which is unknown or unmapped", f.name, h)
		}
		delete(f.held, h)
	})
}

func (t target) Busy() bool  { return t.f.busy.Load() }
func (target) Err() error    { return nil }
func (t target) Owned() bool { return !t.f.adopted }

func (t target) Revoke() error {
	f := t.f
	if f.noRevoke {
		return errors.ErrUnsupported
	}
	f.world.mu.Lock()
	assert.False(f.world.t, f.ended, "rule 4: %s is revoked after its end", f.name)
	f.world.mu.Unlock()
	return f.world.call(f.name + " revoke")
}

func (t target) Abort() error { return t.f.end("abort", true) }
func (t target) Close() error { return t.f.end("close", !t.f.adopted) }

func (f *fake) end(call string, destroys bool) error {
	err := f.do(call, func() {
		if destroys {
			clear(f.held)
		}
	})
	f.world.mu.Lock()
	defer f.world.mu.Unlock()
	f.ended = true
	return err
}

// operate is a collective on b.
func (f *fake) operate(ctx context.Context, b alloc.Block) error {
	seg, err := f.world.alloc.SegmentOf(b)
	if err != nil {
		return err
	}
	g, err := f.Lock(ctx)
	if err != nil {
		return err
	}
	defer g.Unlock()
	return f.do("operate", func() {
		if f.held[hooks.Handle(seg.ID)] != seg {
			f.world.t.Errorf("rule 1: %s operates on %v, which it has not registered", f.name, seg)
		}
	})
}
