package alloc_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/lease"
)

// meddler makes random calls on pools and graphs that other goroutines use too.
type meddler struct {
	*rig
	random *rand.Rand
	pools  []*alloc.Pool
	graph  *atomic.Pointer[alloc.Graph]
	watch  *atomic.Pointer[alloc.Watch]
	s      *alloc.Stream
	live   []alloc.Block
}

func (m *meddler) take(p *alloc.Pool) error {
	b, err := p.Alloc(1+device.Size(m.random.Int64N(int64(KiB<<m.random.IntN(15)))), m.s)
	if err != nil {
		return err
	}
	m.live = append(m.live, b)
	return m.s.Copy(b, alloc.Block{})
}

func (m *meddler) giveBack() error {
	if len(m.live) == 0 {
		return nil
	}
	b := m.live[0]
	m.live = m.live[1:]
	return m.Free(b)
}

func (m *meddler) record(*alloc.Graph) error {
	b, err := m.Alloc(whole, m.s)
	if err != nil {
		return err
	}
	if m.random.IntN(4) == 0 {
		err = m.watch.Load().Captured(b)
	}
	return errors.Join(err, m.s.Fill(b, 1), m.Free(b), m.giveBack())
}

func (m *meddler) graphPool() *alloc.Pool {
	if g := m.graph.Load(); g != nil {
		return g.Pool()
	}
	return nil
}

func (m *meddler) step() error {
	ctx, p := context.Background(), m.pools[m.random.IntN(len(m.pools))]
	switch m.random.IntN(16) {
	case 0:
		return p.Pause(ctx, alloc.Contents(m.random.IntN(2)))
	case 1, 2:
		return p.Resume(ctx)
	case 3:
		return errors.Join(p.EmptyCache(), m.EmptyCache())
	case 4:
		g, err := m.Capture(m.s, []*alloc.Pool{nil, m.pools[1], m.graphPool()}[m.random.IntN(3)], m.record)
		if err != nil {
			return err
		}
		if old := m.graph.Swap(g); old != nil {
			return old.Close()
		}
	case 5, 6:
		if g := m.graph.Load(); g != nil {
			return g.Launch(m.s)
		}
	case 7:
		if q := m.graphPool(); q != nil {
			return errors.Join(q.Pause(ctx, alloc.KeepContents), q.Resume(ctx))
		}
	case 8:
		w, err := friend.Of(m.Allocator).Watch("comm", idleWatcher{}, lease.AllPools, false)
		if err == nil {
			w = m.watch.Swap(w)
			w.Stop()
			w.MarkDestroyed()
		}
		return err
	case 9, 10, 11:
		return m.take(p)
	default:
		return m.giveBack()
	}
	return nil
}

// The simulator refuses a launch or a copy on memory that is gone, and a capture that was broken.
func TestGraphsPausesAndCloseRaceUnderFaults(t *testing.T) {
	for seed := range uint64(9) {
		r := newRig(t, alloc.WithPolicy(alloc.Policy(seed%3)), alloc.WithLimit(10*whole), alloc.WithTimeout(10*time.Second))
		pools := []*alloc.Pool{r.DefaultPool(), r.mustPool("graphs"), r.mustPool("lockstep", alloc.Lockstep()), r.mustPool("lent", alloc.Lent()), r.HostPool()}
		var graph atomic.Pointer[alloc.Graph]
		var watch atomic.Pointer[alloc.Watch]
		var calls, steps atomic.Uint64
		watch.Store(r.mustWatch())
		var meddlers []*meddler
		for i := range uint64(4) {
			meddlers = append(meddlers, &meddler{rig: r, random: rand.New(rand.NewPCG(seed, i)), pools: pools, graph: &graph, watch: &watch, s: r.stream()})
		}
		r.dev.Intercept(func(sim.Call) error {
			runtime.Gosched()
			if seed%2 == 1 && calls.Add(1)%23 == 0 {
				return errInjected
			}
			return nil
		})
		var wg sync.WaitGroup
		for _, m := range meddlers {
			wg.Go(func() {
				for range 100 {
					if err := m.step(); err != nil {
						assert.NotRegexp(t, `sim:0: (invalid|stream is|event is)|gave up|already freed`, err.Error(), "seed %d", seed)
					}
					if steps.Add(1) == 350 {
						_ = r.Close() // the last one, without faults, must finish the job
					}
				}
			})
		}
		wg.Wait()
		r.dev.Intercept(nil)
		require.NoError(t, errors.Join(r.Close(), audit(r.Allocator)), "seed %d", seed)
		require.Zero(t, r.dev.Usage(), "seed %d", seed)
	}
}
