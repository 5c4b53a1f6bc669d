package local

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
)

// shape is what the ranks of a collective must agree on.
type shape struct {
	kind       comm.Kind
	size       device.Size
	dataType   comm.DataType
	reduction  comm.Reduction
	root       int
	send, recv memoryKind
}

func shapeOf(t task) shape {
	s := shape{t.Kind, t.Send.Size, t.Type, t.Reduction, -1, t.send.memoryKind, t.recv.memoryKind}
	switch t.Kind {
	case comm.AllGather: // In place, each rank's share has its own offset.
		s.send.offset = 0
	case comm.ReduceScatter:
		s.recv.offset = 0
	case comm.Broadcast: // The root's own buffer has no counterpart.
		s.root, s.send = t.Peer, memoryKind{}
	case comm.Reduce:
		s.root, s.recv = t.Peer, memoryKind{}
	}
	return s
}

func (s shape) String() string {
	text := fmt.Sprintf("%v of %d bytes", s.kind, s.size)
	if s.kind != comm.AllGather && s.kind != comm.Broadcast {
		text += fmt.Sprintf(" (%v, %v)", s.dataType, s.reduction)
	}
	if s.root >= 0 {
		text += fmt.Sprintf(" with root %d", s.root)
	}
	if s.send != (memoryKind{}) {
		text += " from " + s.send.String()
	}
	if s.recv != (memoryKind{}) {
		text += " into " + s.recv.String()
	}
	return text
}

// group is where the ranks meet. Since each waits for the rest, there is one meeting at a time.
type group struct {
	id     string
	size   int
	joined int                            // guarded by family.mu
	notice atomic.Pointer[comm.PeerError] // of the first rank to abort

	running *atomic.Int64 // ranks that have not ended; apart from the group, since it is asked for longer

	mu         sync.Mutex
	changed    chan struct{} // closed and replaced at each change
	current    *meeting
	unreceived map[route][]*message // not yet taken, oldest first
	closed     []int                // ranks
	err        error                // once set, nothing more succeeds
}

type meeting struct {
	shape   shape
	first   int // the rank that opened it
	data    [][]byte
	arrived int
}

type route struct{ from, to int }

type message struct {
	route
	data         []byte
	unregistered bool
	taken        bool
}

func newGroup(id string, size int) *group {
	running := new(atomic.Int64)
	running.Store(int64(size))
	return &group{id: id, size: size, running: running, changed: make(chan struct{}), unreceived: map[route][]*message{}}
}

// change calls f under the lock, and wakes all who wait.
func (g *group) change(f func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	f()
	close(g.changed)
	g.changed = make(chan struct{})
}

const anyRank = -1

// await waits until ready, which it calls under the lock, unless the group fails or peer closes first.
func (g *group) await(ctx context.Context, peer int, ready func() bool) error {
	for {
		g.mu.Lock()
		done, err, changed := ready(), g.err, g.changed
		if i := slices.IndexFunc(g.closed, func(rank int) bool { return peer == anyRank || peer == rank }); i >= 0 && err == nil {
			err = fmt.Errorf("rank %d has closed", g.closed[i])
		}
		g.mu.Unlock()
		switch {
		case done:
			return nil
		case err != nil:
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// meet hands in one rank's bytes and returns every rank's, to be read only.
func (g *group) meet(ctx context.Context, rank int, s shape, data []byte) (_ [][]byte, err error) {
	var m *meeting
	g.change(func() {
		if g.current == nil {
			g.current = &meeting{shape: s, first: rank, data: make([][]byte, g.size)}
		}
		switch m, err = g.current, g.err; {
		case err != nil:
		case m.data[rank] != nil: // a graph's, beside another
			err = fmt.Errorf("rank %d runs two collectives of one group at once", rank)
		case s.send.unregistered != m.shape.send.unregistered || s.recv.unregistered != m.shape.recv.unregistered:
			err = fmt.Errorf("ranks disagree: %w: rank %d called %v, and rank %d %v", ErrMixed, m.first, m.shape, rank, s)
		case s != m.shape:
			err = fmt.Errorf("ranks disagree: rank %d called %v, and rank %d %v", m.first, m.shape, rank, s)
		}
		if err != nil {
			return
		}
		m.data[rank] = data
		if m.arrived++; m.arrived == g.size {
			g.current = nil
		}
	})
	if err == nil {
		err = g.await(ctx, anyRank, func() bool { return m.arrived == g.size })
	}
	return m.data, err
}

func (g *group) post(r route, data []byte, unregistered bool) *message {
	m := &message{route: r, data: data, unregistered: unregistered}
	g.change(func() { g.unreceived[r] = append(g.unreceived[r], m) })
	return m
}

func (g *group) take(ctx context.Context, r route, size device.Size, unregistered bool) (data []byte, err error) {
	if err := g.await(ctx, r.from, func() bool { return g.err == nil && len(g.unreceived[r]) > 0 }); err != nil {
		return nil, err
	}
	g.change(func() {
		m := g.unreceived[r][0]
		if data = m.data; device.Size(len(data)) != size {
			err = fmt.Errorf("ranks disagree: rank %d sent %d bytes, and rank %d received %d", r.from, len(data), r.to, size)
			return
		}
		if m.unregistered != unregistered {
			err = fmt.Errorf("ranks disagree: %w: in a send from rank %d to rank %d", ErrMixed, r.from, r.to)
			return
		}
		m.taken, g.unreceived[r] = true, slices.Delete(g.unreceived[r], 0, 1)
	})
	return data, err
}

func (g *group) awaitTaken(ctx context.Context, messages []*message) error {
	for _, m := range messages {
		if err := g.await(ctx, m.to, func() bool { return m.taken }); err != nil {
			return err
		}
	}
	return nil
}

// fail ends what is under way, and all that comes later.
func (g *group) fail(err error) {
	g.change(func() {
		if g.err == nil {
			g.err = err
		}
	})
}

func (g *group) leave(rank int) { g.change(func() { g.closed = append(g.closed, rank) }) }
