package main

import (
	"errors"
	"maps"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/replay"
	"github.com/segalloc/segalloc/device"
)

// ours is segalloc as a contender. It does what bench/torch does with the peers.
type ours struct {
	*segalloc.Memory
	streams  []*alloc.Stream
	workload *replay.Workload
	player   *replay.Player
	unsplit  *alloc.Pool // The seeding cases take their segments from it.
}

// openOurs ignores the settings in the environment.
func openOurs(backend segalloc.Backend, options ...alloc.Option) (*ours, error) {
	m, err := segalloc.Open(backend, 0, append([]alloc.Option{alloc.WithDefaults()}, options...)...)
	if err != nil {
		return nil, err
	}
	return &ours{Memory: m}, nil
}

func (o *ours) close() error { return o.Close() }

func (o *ours) load(w *replay.Workload) (err error) {
	o.workload = w
	o.player, err = replay.NewPlayer(w, o.Allocator)
	return err
}

func (o *ours) passes(n int) (r reading, err error) {
	for range n {
		pass, err := o.player.Pass()
		if err != nil {
			return r, err
		}
		r.Ops += o.workload.Count
		r.Elapsed += time.Duration(pass.NsPerOp * float64(o.workload.Count))
		r.PeakReserved = pass.PeakReserved
		if pass.SegmentsCreated > 0 {
			r.Grew++
		}
	}
	return r, nil
}

func (o *ours) latencies() (reading, error) {
	times, err := o.player.Latencies()
	if err != nil {
		return reading{}, err
	}
	r := spread(times)
	start, last := time.Now(), time.Duration(0)
	for i := range times {
		now := time.Since(start)
		times[i], last = now-last, now
	}
	r.Clock = spread(times).P50
	return r, nil
}

// spread sorts times, of which there is at least one, and returns their percentiles.
func spread(times []time.Duration) reading {
	slices.Sort(times)
	n := len(times)
	return reading{Ops: n, P50: times[n/2], P99: times[n*99/100], Worst: times[n-1]}
}

func (o *ours) statistics() (map[string]int64, error) {
	stats := o.Stats()
	return maps.Collect(stats.All()), nil
}

func (o *ours) firstBlock(size device.Size) (reading, error) {
	if err := o.EmptyCache(); err != nil {
		return reading{}, err
	}
	start := time.Now()
	b, err := o.Alloc(size, nil)
	r := reading{Ops: 1, Elapsed: time.Since(start)}
	return r, errors.Join(err, o.Free(b))
}

// pairs times from the first goroutine's start to the last one's end.
func (o *ours) pairs(job pairJob, n int) (reading, error) {
	for len(o.streams) <= job.streams {
		s, err := o.NewStream()
		if err != nil {
			return reading{}, err
		}
		o.streams = append(o.streams, s)
	}
	var user *alloc.Stream
	if job.cross {
		user = o.streams[job.streams]
	}
	starts, ends, errs := make([]time.Time, job.goroutines), make([]time.Time, job.goroutines), make([]error, job.goroutines)
	var arrived atomic.Int64
	var wg sync.WaitGroup
	for i := range job.goroutines {
		own := o.streams[:job.streams]
		if job.goroutines > 1 {
			own = own[i%job.streams:][:1]
		}
		run := func(n int) error {
			if job.two {
				return runTwos(o.Allocator, job.size, own[0], n)
			}
			return runPairs(o.Allocator, job.size, own, user, n)
		}
		wg.Go(func() {
			err := run(len(own))
			barrier(&arrived, job.goroutines)
			starts[i] = time.Now()
			errs[i] = errors.Join(err, run(n))
			ends[i] = time.Now()
		})
	}
	wg.Wait()
	elapsed := slices.MaxFunc(ends, time.Time.Compare).Sub(slices.MinFunc(starts, time.Time.Compare))
	if job.two {
		n *= 2
	}
	return reading{Ops: n * job.goroutines, Elapsed: elapsed}, errors.Join(errs...)
}

// barrier returns once n goroutines have called it. Where each can have a CPU, it keeps that CPU meanwhile.
func barrier(arrived *atomic.Int64, n int) {
	crowded := n > runtime.GOMAXPROCS(0)
	for arrived.Add(1); arrived.Load() < int64(n); {
		if crowded {
			runtime.Gosched()
		}
	}
}

func runPairs(a *alloc.Allocator, size device.Size, streams []*alloc.Stream, user *alloc.Stream, n int) error {
	next := 0
	for range n {
		b, err := a.Alloc(size, streams[next])
		if err != nil {
			return err
		}
		if user != nil {
			if err := a.RecordStream(b, user); err != nil {
				return err
			}
		}
		if err := a.Free(b); err != nil {
			return err
		}
		if next++; next == len(streams) {
			next = 0
		}
	}
	return nil
}

// runTwos allocates a block and one of twice its size, and frees them in that order, n times.
func runTwos(a *alloc.Allocator, size device.Size, s *alloc.Stream, n int) error {
	for range n {
		first, err := a.Alloc(size, s)
		if err != nil {
			return err
		}
		second, err := a.Alloc(2*size, s)
		if err != nil {
			return err
		}
		if err := a.Free(first); err != nil {
			return err
		}
		if err := a.Free(second); err != nil {
			return err
		}
	}
	return nil
}
