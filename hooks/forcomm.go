package hooks

import (
	"fmt"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/deviceorder"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/lease"
	"github.com/segalloc/segalloc/internal/oplog"
	"github.com/segalloc/segalloc/internal/poll"
)

// These aliases hide the methods in this file from the public API. Package comm reaches them with friend.Of.
type (
	forComm           = friend.Methods[commAPI]
	attachmentForComm = friend.Methods[attachmentAPI]
)

type commAPI struct{ hooks *Hooks }

// Order returns the order of issue of the device's groups.
func (api commAPI) Order() *deviceorder.Order { return &api.hooks.order }

// Recorder returns the record of the device's recent operations.
func (api commAPI) Recorder() *oplog.Recorder { return &api.hooks.recorder }

// AsksForAll reports whether the hooks are from WithAllPools.
func (api commAPI) AsksForAll() bool { return api.hooks.askedAll }

// NamesPools reports whether the hooks are from WithPools, with at least one pool.
func (api commAPI) NamesPools() bool { return !api.hooks.askedAll && len(api.hooks.pools) > 0 }

// InLockstep is for a target whose ranks must pair the same segments. It returns hooks that give
// the target nothing but lockstep pools, or pools with a source, that are asked for: those added later, and if keepNamed is set, those that these hooks name.
func (api commAPI) InLockstep(keepNamed bool) *Hooks {
	s := selection{filter: lease.NoPools, lockstep: true}
	if keepNamed {
		s.pools = api.hooks.pools
	}
	return api.hooks.with(s)
}

type attachmentAPI struct{ at *Attachment }

// Registers reports whether the target is given a block that is not empty as registered memory. It needs no lock.
func (api attachmentAPI) Registers(b alloc.Block) bool { return api.at.registers(b) }

// Use is [Guard.Use] for work that has put the block under a hold of its own.
func (attachmentAPI) Use(g Guard, b alloc.Block, w work) (Handle, error) { return g.useFor(b, w) }

// UseInGraph is Use for work that a graph captures. It includes Captured.
func (attachmentAPI) UseInGraph(g Guard, b alloc.Block, graph *alloc.Graph) error {
	return g.useInGraph(b, graph)
}

// Captured says that a graph has captured the target's work on the live block b. Until the target
// has been destroyed, the block's segment cannot be paused, and if it is released, its addresses are not used again.
// If b spans pages of a pool that the target takes, and the target takes no spans, the error matches [alloc.ErrSpans].
func (api attachmentAPI) Captured(b alloc.Block) error { return api.at.watch.Captured(b) }

// MarkDestroyed says that the application has destroyed a communicator that Close only detached.
// That lifts the rules of Captured. It is an error before [Attachment.Done] is closed.
func (api attachmentAPI) MarkDestroyed() error {
	if !poll.IsClosed(api.at.done) {
		return api.at.named(fmt.Errorf("%w: it is still attached", alloc.ErrInvalid))
	}
	api.at.watch.MarkDestroyed()
	return nil
}

// Failure returns the error that has failed the target, without the target's name. It is nil if the target has only been closed or aborted.
func (api attachmentAPI) Failure() error { return api.at.failed() }

// Fail says that the target's work has failed. It cannot be locked any more, and
// takes no new segments. It keeps those it has until it is closed or aborted,
// since to deregister before a revoke could fault a peer. The first error stays.
func (api attachmentAPI) Fail(err error) { api.at.fail(err, true) }
