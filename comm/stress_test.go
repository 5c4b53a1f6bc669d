package comm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/poll"
)

// trial is one rank of a group that is ended, in some way, while it works.
type trial struct {
	*segalloc.Memory
	comm   *comm.Comm
	random *rand.Rand
}

// sum checks any result that is said to be good.
func (r trial) sum(ctx context.Context, s *alloc.Stream, value byte) (err error) {
	b, err := r.Alloc(64, s)
	if err != nil {
		return err
	}
	defer func() {
		if freeErr := r.Free(b); freeErr != nil {
			err = freeErr
		}
	}()
	if err := s.Fill(b, value); err != nil {
		return err
	}
	w, err := r.comm.Batch(ctx, s, reduction(b), comm.Op{Kind: comm.Barrier})
	if err != nil {
		return err
	}
	if r.random.IntN(2) == 0 {
		return nil // and the next overwrites the block, if it can get it
	}
	got := make([]byte, b.Size())
	if err := errors.Join(w.Before(s), s.Download(ctx, got, b), w.Wait(ctx)); err != nil {
		return err
	}
	if want := value * byte(r.comm.Size()); r.Device().Info().HoldsData && bytes.Count(got, []byte{want}) != len(got) {
		return fmt.Errorf("a sum of %d, not %d", got[0], want)
	}
	return nil
}

func (r trial) run(ctx context.Context, t *testing.T, endAt int, end func(*comm.Comm)) {
	s, err := r.NewStream()
	assert.NoError(t, err)
	var ending sync.WaitGroup
	for i := 0; err == nil; i++ {
		if i == endAt {
			ending.Go(func() { end(r.comm) })
		}
		if i%8 == 7 { // aside, since it waits for the other group's work
			ending.Go(func() { assert.NoError(t, r.EmptyCache()) })
		}
		err = r.sum(ctx, s, byte(i))
	}
	assert.True(t, errors.Is(err, comm.ErrAborted) || errors.Is(err, alloc.ErrClosed), err)
	assert.NotErrorIs(t, err, comm.ErrTimeout)
	_ = r.comm.Close(ctx) // it may repeat the failure
	ending.Wait()
	assert.True(t, poll.IsClosed(r.comm.Done()))
	assert.Empty(t, r.comm.Segments())
	assert.NoError(t, s.Close())
}

func TestStressOfEndsRacingWork(t *testing.T) {
	const ranks, rounds = 3, 12
	ctx, goroutines := t.Context(), runtime.NumGoroutine()
	ends := []func(*comm.Comm){
		func(c *comm.Comm) { assert.NoError(t, c.Abort(ctx)) },
		func(c *comm.Comm) { c.Fail(errEngine) },
		func(c *comm.Comm) { _ = c.Close(ctx) },
	}
	for seed, backend := range []segalloc.Backend{segalloc.Host, segalloc.Sim} {
		devices, err := segalloc.OpenAll(backend, ranks)
		require.NoError(t, err)
		random := rand.New(rand.NewPCG(uint64(seed), 0))
		for range rounds {
			var wg sync.WaitGroup
			for range 2 { // unordered, since two groups' goroutines cannot agree on an order
				g, err := local.New(ctx, devices.Hooks(), comm.Unordered(), comm.WithTimeout(time.Minute))
				require.NoError(t, err)
				for rank, c := range g {
					r := trial{devices[rank], c, rand.New(rand.NewPCG(random.Uint64(), 0))}
					endAt, end := random.IntN(30), ends[random.IntN(len(ends))]
					wg.Go(func() { r.run(ctx, t, endAt, end) })
				}
			}
			wg.Wait()
		}
		for _, m := range devices {
			assert.NoError(t, m.EmptyCache())
			assert.Zero(t, m.Stats().ReservedBytes.All.Current)
			assert.Equal(t, m.Hooks.Stats().Registrations, m.Hooks.Stats().Deregistrations)
			if dev, ok := m.Device().(*sim.Device); ok {
				assert.NoError(t, m.Allocator.Close())
				assert.Zero(t, dev.Usage())
			}
		}
		require.NoError(t, devices.Close())
	}
	assert.NoError(t, poll.For(20*time.Second, func() (bool, error) { return runtime.NumGoroutine() <= goroutines, nil }))
}
