package monitor

import (
	"context"
	"sync/atomic"

	"github.com/segalloc/segalloc/comm"
)

// barrier is the launches of one collective.
type barrier struct {
	toArrive, toLeave atomic.Int64
	begun, over       chan struct{}
}

// Together calls f, in which each of so many ranks launches once. No launch begins before
// all can, and no other work reaches any device until all have returned.
//
// Ranks that share a GPU need that. The first one's kernel waits on the GPU for the others'. A driver
// call in between that waits for the GPU, or work in a hardware queue behind that kernel, can keep them out for good.
func (mon *Monitor) Together(ranks int, f func()) {
	m := &barrier{begun: make(chan struct{}), over: make(chan struct{})}
	m.toArrive.Store(int64(ranks))
	m.toLeave.Store(int64(ranks))
	mon.barrier.Store(m)
	defer mon.barrier.Store(nil)
	f()
}

// launchAtBarrier makes one rank's launch, unless the rank is revoked while it waits for the others.
func (mon *Monitor) launchAtBarrier(revoking context.Context, launch func() error) error {
	m := mon.barrier.Load()
	if m == nil {
		return launch()
	}
	if m.toArrive.Add(-1) == 0 {
		mon.gate.Lock()
		defer mon.gate.Unlock()
		close(m.begun)
	}
	err := comm.ErrAborted
	select {
	case <-m.begun:
		err = launch()
	case <-revoking.Done():
	}
	if m.toLeave.Add(-1) == 0 {
		close(m.over)
	}
	if err == nil {
		<-m.over
	}
	return err
}
