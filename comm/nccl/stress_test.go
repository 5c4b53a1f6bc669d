package nccl

import (
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/bench/stress"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
)

// sharedGPU is one rank's view of a GPU that two have. It remembers its streams, for the fake's kernels.
type sharedGPU struct {
	simGPU
	streams *sync.Map
}

func (g sharedGPU) Info() device.Info {
	info := g.simGPU.Info()
	info.UUID[0] = 1
	return info
}

func (g sharedGPU) NewStream() (device.Stream, error) {
	s, err := g.simGPU.NewStream()
	if err == nil {
		g.streams.Store(s.ID(), s)
	}
	return s, err
}

// pair is a fake communicator of two ranks. A kernel runs until the other rank has launched too, or until a revoke.
type pair struct {
	launches [2]int
	waiting  []func() // the kernels of the rank that is ahead
	revokes  sync.WaitGroup
}

// pairUp has f's communicators behave as pairs.
func pairUp(f *fakeNCCL, gpus [2]sharedGPU) {
	byID, pairs := map[rawID]*pair{}, map[Handle]*pair{}
	a := f.api
	a.initRank = func(out *Handle, size int32, id rawID, rank int32, cfg *config) result {
		r := f.initRank(out, size, id, rank, cfg)
		f.locked(func() {
			if byID[id] == nil {
				byID[id] = new(pair)
				byID[id].revokes.Add(2)
			}
			pairs[*out] = byID[id]
		})
		return r
	}
	launch := func(h Handle, id device.StreamID) result {
		return f.on(h, func(c *fakeComm) result {
			p := pairs[h]
			if p.launches[c.rank]++; p.launches[c.rank] > p.launches[1-c.rank] && !c.revoked {
				s, _ := gpus[c.rank].streams.Load(id)
				p.waiting = append(p.waiting, s.(*sim.Stream).Hold())
			} else if len(p.waiting) > 0 {
				p.waiting[0]()
				p.waiting = p.waiting[1:]
			}
			return success
		})
	}
	a.revoke = func(h Handle, _ int32) result {
		var p *pair
		f.on(h, func(c *fakeComm) result {
			p, c.revoked = pairs[h], true
			for _, release := range p.waiting {
				release()
			}
			return success
		})
		p.revokes.Done()
		p.revokes.Wait()
		return success
	}
	a.allGather = func(_, _ device.Ptr, _ uintptr, _ int32, h Handle, s device.StreamID) result { return launch(h, s) }
	a.allReduce = func(_, _ device.Ptr, _ uintptr, _, _ int32, h Handle, s device.StreamID) result { return launch(h, s) }
	a.send = func(_ device.Ptr, _ uintptr, _, _ int32, h Handle, s device.StreamID) result { return launch(h, s) }
	a.reduceScatter, a.broadcast, a.recv = a.allReduce, a.allReduce, a.send
	a.groupStart = func() result { return success }
	a.groupEnd = a.groupStart
}

func TestStressOfTwoRanksOnOneGPU(t *testing.T) {
	f := newFake(t, SharedGPUVersion)
	var gpus [2]sharedGPU
	for i := range gpus {
		dev, err := sim.Open(sim.Config{})
		require.NoError(t, err)
		gpus[i] = sharedGPU{simGPU{dev}, new(sync.Map)}
	}
	pairUp(f, gpus)
	report, err := stress.Run(t.Context(), stress.Config{
		Devices: []device.Device{gpus[0], gpus[1]}, NewGroup: f.CreateAll,
		Duration: 300 * time.Millisecond, Goroutines: 2, Faults: true, Seed: uint64(time.Now().UnixNano()),
	})
	require.NoError(t, err)
	require.NoError(t, report.Err(), "%v", report)
	f.locked(func() {
		for h, c := range f.comms {
			assert.True(t, c.gone, "communicator %d", h)
		}
	})
	assert.Zero(t, gpus[0].Usage().Bytes+gpus[1].Usage().Bytes)
}
