package comm

import (
	"context"

	"github.com/segalloc/segalloc/hooks"
)

// Engine is one rank in a library of collectives. It is right when it passes package commtest.
// Register, Deregister, Launch, Settle, Abort and Close are called one at a time; the rest at any time.
type Engine interface {
	hooks.Target
	// Rank returns this rank's index, from 0, and Size the number of ranks.
	Rank() int
	Size() int
	// ID is the same on all ranks, and differs between groups. It is empty if that is not known.
	ID() string

	// CanReduce returns an error that matches [errors.ErrUnsupported] if the library lacks a reduction.
	CanReduce(DataType, Reduction) error
	// Launch enqueues tasks. It may block on the peers. It is called inside [device.Bind].
	Launch(context.Context, Launch) error
	// Settle waits until calls that the application made itself have been enqueued.
	Settle() error
	// Err returns, without waiting, a failure that happened in the background, such as a lost peer.
	Err() error

	// NewTicket returns up to 256 bytes that stand for a group that is yet to be made, and
	// Create makes one rank of it, through [Attach]. They also work after this engine has ended.
	NewTicket() ([]byte, error)
	Create(ctx context.Context, h *hooks.Hooks, ticket []byte, rank, size int, options ...Option) (*Comm, error)

	// Revoke stops the work and frees any goroutine that is blocked in the engine. It is called without the lock, and may return
	// [errors.ErrUnsupported]. Abort destroys the engine without its peers' help. Close is the last call to an engine that is
	// idle and is not aborted. Owned reports whether Close destroys the engine; one that is not owned is never aborted unasked.
	Revoke() error
	Abort() error
	Owned() bool
	Close() error
}
