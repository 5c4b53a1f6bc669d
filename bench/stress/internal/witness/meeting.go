package witness

import (
	"context"
	"sync/atomic"

	"github.com/segalloc/segalloc/comm"
)

// meeting is the launches of one collective.
type meeting struct {
	toCome, toLeave atomic.Int64
	begun, over     chan struct{}
}

// Together calls f, in which each of so many ranks launches once. No launch begins before
// all can, and no other work reaches any device until all have returned.
//
// Ranks that share a GPU need that. The first one's kernel waits on the GPU for the others'. A driver
// call in between that waits for the GPU, or work in a hardware queue behind that kernel, can keep them out for good.
func (w *Witness) Together(ranks int, f func()) {
	m := &meeting{begun: make(chan struct{}), over: make(chan struct{})}
	m.toCome.Store(int64(ranks))
	m.toLeave.Store(int64(ranks))
	w.meeting.Store(m)
	defer w.meeting.Store(nil)
	f()
}

// meet makes one rank's launch, unless the rank is revoked while it waits for the others.
func (w *Witness) meet(revoking context.Context, launch func() error) error {
	m := w.meeting.Load()
	if m == nil {
		return launch()
	}
	if m.toCome.Add(-1) == 0 {
		w.gate.Lock()
		defer w.gate.Unlock()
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
