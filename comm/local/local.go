// Package local is a communicator whose ranks are in one process, on any
// devices. It moves real bytes, through host memory.
//
// It checks what NCCL does not. An operation fails if the ranks disagree about it, if its memory
// is not in one registration until it ends, if that registration is of an earlier segment at the same
// address, or if one rank's memory is registered or in a window and its peer's is not. That
// makes it the test of the hooks on machines without a GPU. It takes spans, and has windows.
//
// On the host back end an operation is work on a stream, as on a GPU: it can hang there,
// and it can be captured. On any other, the call blocks until the operation is over.
// An operation that needs a rank that has closed fails.
package local

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/inprocess"
	"github.com/segalloc/segalloc/hooks"
)

// Errors of an operation on memory that the hooks should have registered.
var (
	ErrUnregistered = errors.New("memory is not registered")
	ErrMixed        = errors.New("one rank's memory is registered and its peer's is not")
	ErrStale        = errors.New("registration is of an earlier segment")
)

// New makes a group with one rank on each of the given hooks, which must be of different allocators.
func New(ctx context.Context, ranks []*hooks.Hooks, options ...comm.Option) (comm.Ranks, error) {
	if err := inprocess.Check(ranks); err != nil {
		return nil, fmt.Errorf("local: %w", err)
	}
	f := &family{forming: map[string]*group{}}
	return inprocess.CreateAll(ctx, f.Create, newTicket(), ranks, options)
}

// family is a group and its descendants.
type family struct {
	mu      sync.Mutex
	forming map[string]*group // by ticket, until every rank has come
}

func newTicket() []byte { return []byte(rand.Text()[:12]) }

func (f *family) NewTicket() ([]byte, error) { return newTicket(), nil }

func (f *family) Create(ctx context.Context, h *hooks.Hooks, ticket []byte, rank, size int, options ...comm.Option) (*comm.Comm, error) {
	id := string(ticket)
	f.mu.Lock()
	g := f.forming[id]
	if g == nil {
		g = newGroup(id, size)
		f.forming[id] = g
	}
	if g.joined++; g.joined == size {
		delete(f.forming, id)
	}
	f.mu.Unlock()
	return comm.Attach(ctx, h, fmt.Sprintf("local rank %d of %d", rank, size), newEngine(f, g, rank), options...)
}

// engine is one rank. It has no lock, so the race detector reports a caller that lacks the hooks' one.
type engine struct {
	*family
	group *group
	rank  int
	registrations
	stopOnce sync.Once
	revoked  context.Context
	revoke   context.CancelFunc
	failure  atomic.Pointer[error] // of work on a stream
}

func newEngine(f *family, g *group, rank int) *engine {
	e := &engine{family: f, group: g, rank: rank, registrations: newRegistrations()}
	e.revoked, e.revoke = context.WithCancel(context.Background())
	return e
}

func (e *engine) Rank() int     { return e.rank }
func (e *engine) Size() int     { return e.group.size }
func (e *engine) ID() string    { return e.group.id }
func (e *engine) Owned() bool   { return true }
func (e *engine) Settle() error { return nil }

func (e *engine) CanReduce(comm.DataType, comm.Reduction) error { return nil }

func (e *engine) Features() comm.Features {
	running := e.group.running
	return comm.Features{
		Alert: e.alert, OneMachine: true,
		RegisterSpan: e.registerSpan, LongestSpan: math.MaxInt, RegisterWindow: e.registerWindow,
		PeersStopped: func() bool { return running.Load() == 0 },
	}
}

func (e *engine) alert(notice comm.PeerError) { e.group.notice.CompareAndSwap(nil, &notice) }

func (e *engine) Err() error {
	if notice := e.group.notice.Load(); notice != nil {
		return notice
	}
	if err := e.failure.Load(); err != nil {
		return *err
	}
	return nil
}

func (e *engine) Revoke() error {
	e.group.fail(fmt.Errorf("rank %d has aborted", e.rank))
	e.revoke()
	return nil
}

func (e *engine) Abort() error {
	defer e.stop()
	return e.Revoke()
}

func (e *engine) stop() { e.stopOnce.Do(func() { e.group.running.Add(-1) }) }

func (e *engine) Close() error {
	e.group.leave(e.rank)
	e.revoke()
	e.stop()
	return nil
}
