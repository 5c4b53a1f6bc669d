package comm_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/hooks"
)

// fakeEngine is an engine on a simulated device. Each launch holds its stream until the test finishes it, or a revoke.
type fakeEngine struct {
	comm.Engine // it has no children
	id          string
	rank, size  int
	adopted     bool
	revoked     chan struct{}

	mu        sync.Mutex
	streams   []*sim.Stream
	holds     []func()
	during    map[string]func() error // runs inside the next call of that name
	lost      error
	destroyed bool
}

func newFakeEngine(rank, size int) *fakeEngine {
	return &fakeEngine{rank: rank, size: size, revoked: make(chan struct{}), during: map[string]func() error{}}
}

func (p *fakeEngine) Rank() int                                   { return p.rank }
func (p *fakeEngine) Size() int                                   { return p.size }
func (p *fakeEngine) ID() string                                  { return p.id }
func (p *fakeEngine) Owned() bool                                 { return !p.adopted }
func (*fakeEngine) CanReduce(comm.DataType, comm.Reduction) error { return nil }
func (*fakeEngine) Settle() error                                 { return nil }
func (*fakeEngine) Close() error                                  { return nil }
func (p *fakeEngine) Deregister(hooks.Handle) error               { return p.enter("deregister") }
func (p *fakeEngine) Register(alloc.Segment) (hooks.Handle, error) {
	return 1, p.enter("register")
}

func (p *fakeEngine) locked(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	f()
}

func (p *fakeEngine) once(call string, f func() error) { p.locked(func() { p.during[call] = f }) }

// hang is a call that only a revoke ends, and that then says that it worked.
func (p *fakeEngine) hang() error { <-p.revoked; return nil }

func (p *fakeEngine) enter(call string) error {
	var f func() error
	p.locked(func() { f, p.during[call] = p.during[call], nil })
	if f == nil {
		return nil
	}
	return f()
}

func (p *fakeEngine) Err() error {
	err := p.enter("err")
	p.locked(func() { err = errors.Join(err, p.lost) })
	return err
}

func (p *fakeEngine) Launch(_ context.Context, l comm.Launch) error {
	s := l.Stream.(*sim.Stream)
	p.locked(func() {
		select {
		case <-p.revoked:
		default:
			if p.streams = append(p.streams, s); !l.Captured {
				p.holds = append(p.holds, s.Hold())
			}
		}
	})
	return p.enter("launch")
}

// finish ends the oldest launch that has not ended.
func (p *fakeEngine) finish() { p.locked(func() { p.holds[0](); p.holds = p.holds[1:] }) }

func (p *fakeEngine) Revoke() error {
	p.locked(func() {
		close(p.revoked)
		for _, release := range p.holds {
			release()
		}
	})
	return nil
}

func (p *fakeEngine) Abort() error { p.locked(func() { p.destroyed = true }); return nil }

// stage is a simulated device that must be given back all that the test takes.
type stage struct {
	*segalloc.Memory
	t *testing.T
}

func newStage(t *testing.T) stage {
	m, err := segalloc.Open(segalloc.Sim, 0)
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, m.Allocator.Close())
		// A group whose stream was behind other work gives its share back from its watchdog.
		dev := m.Device().(*sim.Device)
		for i := 0; i < 1000 && dev.Usage() != (sim.Usage{}); i++ {
			time.Sleep(10 * time.Millisecond)
		}
		assert.Zero(t, dev.Usage())
	})
	return stage{m, t}
}

// actor is a group whose engine is a fake engine.
type actor struct {
	*comm.Comm
	stage      stage
	fakeEngine *fakeEngine
}

func (s stage) attach(p *fakeEngine, options ...comm.Option) actor {
	c, err := comm.Attach(s.t.Context(), s.Hooks, "test", p, options...)
	require.NoError(s.t, err)
	s.t.Cleanup(func() {
		assert.NoError(s.t, c.Abort(context.Background()))
	})
	return actor{c, s, p}
}

// group returns the first of two ranks.
func (s stage) group(options ...comm.Option) actor { return s.attach(newFakeEngine(0, 2), options...) }

func (s stage) block(n device.Size) alloc.Block {
	b, err := s.Alloc(n, nil)
	require.NoError(s.t, err)
	return b
}

func (s stage) stream() *alloc.Stream {
	stream, err := s.NewStream()
	require.NoError(s.t, err)
	return stream
}

func reduction(b alloc.Block) comm.Op {
	return comm.Op{Kind: comm.AllReduce, Send: b, Recv: b, Type: comm.Uint8}
}

func (a actor) try(after *alloc.Stream) (*comm.Work, error) {
	return a.Batch(a.stage.t.Context(), after, reduction(a.stage.block(8)))
}

func (a actor) start() *comm.Work {
	w, err := a.try(nil)
	require.NoError(a.stage.t, err)
	return w
}

func done(t *testing.T, w *comm.Work) bool {
	t.Helper()
	ok, err := w.Done()
	require.NoError(t, err)
	return ok
}

// outcome is Wait for a test on a fake clock, which stands still while anything spins.
func outcome(w *comm.Work) error {
	for range 10_000 {
		synctest.Wait()
		if ok, err := w.Done(); ok || err != nil {
			return err
		}
		time.Sleep(10 * time.Millisecond)
	}
	return errors.New("the work never ends")
}

func second[T any](_ T, err error) error { return err }
