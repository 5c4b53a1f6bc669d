package local

import (
	"context"
	"fmt"
	"sync"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

// shape is what the ranks of an operation must agree on.
type shape struct {
	kind                           comm.Kind
	size                           device.Size
	dataType                       comm.DataType
	reduction                      comm.Reduction
	sendRegistered, recvRegistered bool // NCCL leaves a mix undefined
}

func (s shape) String() string {
	text := fmt.Sprintf("%s of %d bytes", s.kind, s.size)
	if s.kind == comm.AllReduce {
		text += fmt.Sprintf(" (type %d, reduction %d)", s.dataType, s.reduction)
	}
	if !s.sendRegistered {
		text += " from an unregistered pool"
	}
	if !s.recvRegistered {
		text += " into an unregistered pool"
	}
	return text
}

// group is where the ranks meet. Since each waits for the rest, there is one meeting at a time.
type group struct {
	size int

	mu      sync.Mutex
	current *meeting
	err     error // once set, no meeting succeeds
}

type meeting struct {
	shape   shape
	first   int // the rank that opened it
	data    [][]byte
	arrived int
	over    chan struct{}
	err     error // read after over
}

func newGroup(size int) *group { return &group{size: size} }

// meet hands in one rank's bytes and returns every rank's, to be read only.
func (g *group) meet(ctx context.Context, rank int, s shape, data []byte) ([][]byte, error) {
	m, err := g.arrive(rank, s, data)
	if err != nil {
		return nil, err
	}
	if err := poll.Closed(ctx, m.over); err != nil {
		return nil, err
	}
	return m.data, m.err
}

func (g *group) arrive(rank int, s shape, data []byte) (*meeting, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.err != nil {
		return nil, g.err
	}
	if g.current == nil {
		g.current = &meeting{shape: s, first: rank, data: make([][]byte, g.size), over: make(chan struct{})}
	}
	m := g.current
	if s != m.shape {
		return nil, fmt.Errorf("ranks disagree: rank %d called %v, and rank %d %v", m.first, m.shape, rank, s)
	}
	m.data[rank] = data
	if m.arrived++; m.arrived == g.size {
		g.current = nil
		close(m.over)
	}
	return m, nil
}

// fail ends the meeting under way, and all later ones.
func (g *group) fail(err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.err == nil {
		g.err = err
	}
	if m := g.current; m != nil {
		g.current, m.err = nil, g.err
		close(m.over)
	}
}
