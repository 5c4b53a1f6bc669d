package stress

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/trace"
)

const maintenancePause = 20 * time.Millisecond

// maintenance empties the cache, pauses pools and takes snapshots, while the workers use the memory.
type maintenance struct{ verifier }

func (k *rank) maintain(ctx context.Context, a *actor) {
	m := &maintenance{verifier{actor: a, rank: k}}
	choices := []choice{{emptyCache, 30, m.empty}, {pauseKeeping, 10, m.pauseShared}, {pauseDiscarding, 5, m.pauseOwn}, {takeSnapshot, 50, m.inspect}}
	for ctx.Err() == nil {
		m.choose(choices)
		time.Sleep(m.upTo(maintenancePause))
	}
}

func (m *maintenance) empty() error {
	if m.oneIn(3) {
		return m.rank.mem.EmptyCache()
	}
	return pick(m.actor, m.rank.pools).EmptyCache()
}

// pauseShared pauses a pool that the workers are using. They go on to verify what it held.
func (m *maintenance) pauseShared() error {
	k := m.rank
	p := pick(m.actor, slices.DeleteFunc(slices.Clone(k.pools), func(p pool) bool { return !p.pausable }))
	k.pauses.Add(1)
	defer k.pauses.Add(1)
	defer m.resume(p.Pool)
	return m.pause(p.Pool, alloc.KeepContents)
}

func (m *maintenance) pause(p *alloc.Pool, contents alloc.Contents) error {
	if err := p.Pause(context.Background(), contents); err != nil {
		return err
	}
	if _, err := p.Alloc(1, nil); !errors.Is(err, alloc.ErrPaused) {
		m.violation("%s: Alloc in the paused pool %q returns %v", m.name, p.Name(), err)
	}
	if left := p.Stats().ReservedBytes.All.Current; left != 0 {
		m.violation("%s: the paused pool %q has %v reserved", m.name, p.Name(), left)
	}
	return nil
}

// resume resumes a pool. If the workers have taken the memory that it gave up, it has them free some.
func (m *maintenance) resume(p *alloc.Pool) {
	k := m.rank
	defer k.resumeNeedsMemory.Store(false)
	m.retry(func() error {
		err := p.Resume(context.Background())
		if errors.Is(err, alloc.ErrOutOfMemory) {
			k.resumeNeedsMemory.Store(true)
			for len(k.handoffs) > 0 {
				select {
				case handoff := <-k.handoffs:
					m.free(handoff.block)
					m.retry(handoff.ready.Close)
				default:
				}
			}
			for _, other := range k.pools {
				m.tolerate(other.EmptyCache())
			}
		}
		return err
	})
}

// pauseOwn drops a pool's contents under a fill, and uses the block again afterwards.
func (m *maintenance) pauseOwn() error {
	k := m.rank
	made, err := k.newPool()
	if err != nil {
		return err
	}
	defer m.closePool(made)
	s := k.mem.DefaultStream()
	m.lag(s)
	b, err := m.filled(pool{Pool: made, pausable: true}, m.anySize(), s)
	if err != nil {
		return err
	}
	defer m.free(b)
	k.pauses.Add(1)
	err = m.pause(made, alloc.DiscardContents)
	m.resume(made)
	k.pauses.Add(1)
	if err == nil {
		err = m.fill(b, s)
	}
	if err == nil {
		err = m.read(b, s)
	}
	m.verifyReadbacks(0)
	return err
}

// inspect checks a snapshot and the statistics while they change, and now and then changes what is recorded.
func (m *maintenance) inspect() error {
	k := m.rank
	switch m.random.IntN(16) {
	case 0:
		k.mem.RecordHistory(historyLength)
	case 1:
		k.mem.RecordHistory(0)
	case 2:
		k.mem.ResetPeakStats()
	case 3:
		defer k.mem.Subscribe(func(trace.Event) {})()
	}
	live := k.model.live()
	k.checkSnapshot(k.hooks.Snapshot(), live)
	k.checkStats(k.mem.Stats())
	k.checkStats(pick(m.actor, k.pools).Stats())
	return nil
}
