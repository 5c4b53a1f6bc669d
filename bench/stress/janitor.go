package stress

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/trace"
)

const janitorRest = 20 * time.Millisecond

// janitor takes memory from under the workers.
type janitor struct{ hand }

func (k *rank) tidy(ctx context.Context, a *actor) {
	j := &janitor{hand{actor: a, rank: k}}
	moves := []move{{emptyCache, 30, j.empty}, {pauseKeeping, 10, j.pauseShared}, {pauseDiscarding, 5, j.pauseOwn}, {takeSnapshot, 50, j.look}}
	for ctx.Err() == nil {
		j.choose(moves)
		time.Sleep(j.upTo(janitorRest))
	}
}

func (j *janitor) empty() error {
	if j.oneIn(3) {
		return j.rank.mem.EmptyCache()
	}
	return pick(j.actor, j.rank.pools).EmptyCache()
}

// pauseShared pauses a pool that the workers are using. They go on to verify what it held.
func (j *janitor) pauseShared() error {
	k := j.rank
	p := pick(j.actor, slices.DeleteFunc(slices.Clone(k.pools), func(p pool) bool { return !p.pausable }))
	k.pauses.Add(1)
	defer k.pauses.Add(1)
	defer j.resume(p.Pool)
	return j.pause(p.Pool, alloc.KeepContents)
}

func (j *janitor) pause(p *alloc.Pool, contents alloc.Contents) error {
	if err := p.Pause(context.Background(), contents); err != nil {
		return err
	}
	if _, err := p.Alloc(1, nil); !errors.Is(err, alloc.ErrPaused) {
		j.violation("%s: Alloc in the paused pool %q returns %v", j.name, p.Name(), err)
	}
	if left := p.Stats().ReservedBytes.All.Current; left != 0 {
		j.violation("%s: the paused pool %q has %v reserved", j.name, p.Name(), left)
	}
	return nil
}

// resume has the others make room, if they have taken what the pool gave up.
func (j *janitor) resume(p *alloc.Pool) {
	k := j.rank
	defer k.squeezed.Store(false)
	j.persist(func() error {
		err := p.Resume(context.Background())
		if errors.Is(err, alloc.ErrOutOfMemory) {
			k.squeezed.Store(true)
			for len(k.parcels) > 0 {
				select {
				case parcel := <-k.parcels:
					j.free(parcel.block)
					j.persist(parcel.ready.Close)
				default:
				}
			}
			for _, other := range k.pools {
				j.tolerate(other.EmptyCache())
			}
		}
		return err
	})
}

// pauseOwn drops a pool's contents under a fill, and uses the block again afterwards.
func (j *janitor) pauseOwn() error {
	k := j.rank
	made, err := k.newPool()
	if err != nil {
		return err
	}
	defer j.closePool(made)
	s := k.mem.DefaultStream()
	j.lag(s)
	b, err := j.filled(pool{Pool: made, pausable: true}, j.anySize(), s)
	if err != nil {
		return err
	}
	defer j.free(b)
	k.pauses.Add(1)
	err = j.pause(made, alloc.DiscardContents)
	j.resume(made)
	k.pauses.Add(1)
	if err == nil {
		err = j.fill(b, s)
	}
	if err == nil {
		err = j.read(b, s)
	}
	j.settle(0)
	return err
}

// look checks a snapshot and the statistics while they change, and now and then changes what is recorded.
func (j *janitor) look() error {
	k := j.rank
	switch j.random.IntN(16) {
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
	k.checkStats(pick(j.actor, k.pools).Stats())
	return nil
}
