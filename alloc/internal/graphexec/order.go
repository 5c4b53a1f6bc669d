package graphexec

import (
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/device"
)

// Order makes the launches of the graphs that share a pool run one after another, whatever their
// streams, because those graphs reuse each other's memory. It is safe for concurrent use, and the zero Order is ready.
type Order struct {
	mu     sync.Mutex           // It is held around driver calls.
	event  device.Event         // It follows the last launch. It is nil while no launch can be unfinished.
	owner  atomic.Pointer[Exec] // This graph made the last launch, or else the event.
	stream *fence.Timeline      // This stands for the stream of the last launch.
}

// launch enqueues x's graph after the last launch. It reports whether the graph has been enqueued, which it may be despite an error.
func (o *Order) launch(x *Exec, graph device.Graph, stream device.Stream, timeline *fence.Timeline) (enqueued bool, err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.event == nil {
		event, err := stream.Device().NewEvent()
		if err != nil {
			return false, err
		}
		o.event, o.stream = event, timeline
		o.owner.Store(x)
	}
	if o.stream != timeline {
		if err := stream.Wait(o.event); err != nil {
			return false, err
		}
	}
	if err := graph.Launch(stream); err != nil {
		return false, err
	}
	o.stream = timeline
	o.owner.Store(x)
	return true, o.event.Record(stream)
}

// Forget is for a graph whose launches have all finished. If it made the last launch, all earlier ones have finished
// too, and the event is destroyed. Forget does not wait: it records in found whatever has kept it from that, and can be called again.
func (o *Order) Forget(x *Exec, found *wait.Blockers) {
	if o.owner.Load() != x {
		return
	}
	if !o.mu.TryLock() { // A launch can block for as long as its stream's queue is full.
		found.AddHolder("a launch of another graph of the pool")
		return
	}
	defer o.mu.Unlock()
	if o.owner.Load() != x {
		return
	}
	if err := fence.UnlessFault(o.event.Close()); err != nil {
		found.Fail(err)
		return
	}
	o.event, o.stream = nil, nil
	o.owner.Store(nil)
}
