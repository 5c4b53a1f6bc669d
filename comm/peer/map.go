package peer

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/friend"
)

// group is the part of a [comm.Comm] that a buffer uses.
type group interface {
	Rank() int
	Size() int
	Members() []int
	Timeout() time.Duration
	Allocator() *alloc.Allocator
	Err() error
	Fail(error)
	Done() <-chan struct{}
	Exchange(ctx context.Context, data []byte) ([][]byte, error)
	Permute(ctx context.Context, send, recv alloc.Block, pairs []comm.Pair, s *alloc.Stream) (*comm.Work, error)
	Batch(ctx context.Context, s *alloc.Stream, ops ...comm.Op) (*comm.Work, error)
}

// communicator is a [group]. Its Err does not count as having told the application of a failure, since the monitor calls it.
type communicator struct{ *comm.Comm }

func (c communicator) Err() error { return friend.Of(c.Comm).Err() }

// Option changes what [Map] does.
type Option func(*config)

type config struct {
	fabric           func(device.Info) (device.Fabric, error)
	machine, process string
}

// WithFabric has Map ask f, such as topology.Fabric, which NVLink fabric the
// device is in. Without it, or if f fails, a domain is one machine.
func WithFabric(f func(device.Info) (device.Fabric, error)) Option {
	return func(c *config) { c.fabric = f }
}

var thisProcess = sync.OnceValue(rand.Text)

// Map maps each rank's block into the other ranks of its domain. Every rank of c
// must call it, in the same order as its other collectives. Sizes may differ.
//
// The block keeps its memory until the buffer is closed, even if it is freed, and
// its pool cannot be paused. Peers map the whole segment that it is in: to keep other blocks from them, use a
// pool with [alloc.NoSplit]. If the block spans pages, peers map each of them, side by side, so
// that [Buffer.Memory] is still one range. Between processes, Map needs one descriptor a page while it runs.
//
// What fails on one rank is a [*MapError] on the others. Nothing then stays mapped, and c can still be used.
// If ctx ends after the ranks have begun to talk, c fails.
func Map(ctx context.Context, c *comm.Comm, block alloc.Block, options ...Option) (*Buffer, error) {
	if c == nil {
		return nil, fmt.Errorf("peer: %w", invalid("no communicator"))
	}
	return mapOver(ctx, communicator{c}, block, options)
}

func mapOver(ctx context.Context, g group, block alloc.Block, options []Option) (*Buffer, error) {
	if err := cmp.Or(context.Cause(ctx), g.Err()); err != nil {
		return nil, fmt.Errorf("peer: mapping %v: %w", block, err)
	}
	s := &setup{Buffer: newBuffer(g, block), config: config{machine: thisMachine(), process: thisProcess()}}
	for _, option := range options {
		if option != nil {
			option(&s.config)
		}
	}
	if err := errors.Join(s.run(ctx), s.endOffer()); err != nil {
		if s.lost || s.agreed { // some rank may have its buffer
			s.fail(err)
			s.hold.Taint()
		}
		return nil, fmt.Errorf("peer: mapping %v: %w", block, errors.Join(err, s.release()))
	}
	s.start()
	return s.Buffer, nil
}

// setup is a Map in progress.
type setup struct {
	*Buffer
	config
	segments []alloc.Segment // under the block, side by side
	offer    offer
	exports  map[device.Route]handleSet
	fdServer *fdServer // nil unless another process needs descriptors

	round  int
	lost   bool // the ranks no longer know how far each has got
	agreed bool // all have mapped
}

// run takes three rounds. Every rank goes through each, whatever has failed, until one has told the rest.
func (s *setup) run(ctx context.Context) error {
	mine, err := s.prepare()
	ranks, err := exchangeRound(ctx, s, mine, err)
	if err != nil {
		return err
	}
	s.layout = newLayout(ranks)

	err = s.export()
	offers, err := exchangeRound(ctx, s, s.offer, err)
	if err != nil {
		return err
	}
	for rank, o := range offers {
		s.layout.narrow(rank, o.Reach)
	}

	reach, err := s.importAll(ctx, offers)
	reaches, err := exchangeRound(ctx, s, reach, err)
	if err != nil {
		return err
	}
	for rank, r := range reaches {
		s.layout.narrow(rank, r)
	}
	s.agreed = true
	return s.dropUnreachable()
}

// exchangeRound returns every rank's value, or an error on all if one has a failure.
func exchangeRound[T any](ctx context.Context, s *setup, value T, failure error) ([]T, error) {
	type message struct {
		Round   int
		Value   T
		Failure *string
	}
	s.round++
	mine := message{Round: s.round, Value: value}
	if failure != nil {
		mine.Failure = new(failure.Error())
	}
	var all [][]byte
	data, err := json.Marshal(mine)
	if err == nil {
		all, err = s.group.Exchange(ctx, data)
	}
	values := make([]T, len(all))
	for rank := 0; err == nil && rank < len(all); rank++ {
		var m message
		if json.Unmarshal(all[rank], &m) != nil || m.Round != s.round {
			err = errOtherCall(rank)
		} else if m.Failure != nil && failure == nil {
			failure = &MapError{rank, *m.Failure}
		}
		values[rank] = m.Value
	}
	s.lost = err != nil
	return values, errors.Join(failure, err)
}

// prepare checks and holds the block, and makes what this rank needs of its own.
func (s *setup) prepare() (c rankInfo, err error) {
	a, info := s.alloc, s.alloc.Device().Info()
	if s.segments, err = a.SegmentsOf(s.block); err != nil {
		return c, err
	}
	if s.block.Size() == 0 || s.segments[0].Pool == alloc.HostPoolName {
		return c, invalid("the block is empty, or is host memory")
	}
	if err = a.Hold(s.block, s.hold); err != nil {
		return c, err
	}
	if s.stream, err = a.NewStream(); err != nil {
		return c, err
	}
	if s.after, err = s.event(); err != nil {
		return c, err
	}
	if err = s.makePage(); err != nil {
		return c, err
	}
	c = rankInfo{
		Place: device.Place{Machine: info.Backend + " " + s.machine}, Process: s.process, Nonce: rand.Text(),
		Offset: device.Size(s.block.Ptr() - s.segments[0].Addr), Size: s.block.Size(), HasPage: s.page != nil,
	}
	if s.fabric != nil {
		if fabric, err := s.fabric(info); err != nil {
			a.Logger().Info("peer buffer stays inside the machine", "reason", err)
		} else {
			c.Place.Fabric = fabric
		}
	}
	return c, nil
}

// makePage leaves s without one where the device has no counters.
func (s *setup) makePage() error {
	if s.signaler, _ = s.stream.Raw().(device.Signaler); s.sharer == nil || s.signaler == nil {
		return nil
	}
	p, err := s.sharer.MapShared(signalPageSize(len(s.peers)).RoundUp(s.alloc.Device().Info().Granularity))
	if errors.Is(err, errors.ErrUnsupported) {
		s.alloc.Logger().Info("peer buffer permutes through the communicator", "reason", err)
		return nil
	}
	if err == nil {
		s.page, err = viewPage(s.sharer, p, len(s.peers))
	}
	if err == nil {
		s.page.reset()
	}
	return err
}
