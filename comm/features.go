package comm

import (
	"context"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/friend"
)

// Registration is which memory a group registers. It must be the same on every
// rank, since NCCL hangs if one rank's buffer is registered and its peer's is not.
type Registration uint8

// The choices. RegisterNamedPools and RegisterAddedPools are for versions of NCCL in which NVLS can hang; see package nccl.
const (
	// RegisterAll gives the engine only registered memory. A block of a pool that the hooks do not select is registered when it is first used.
	RegisterAll Registration = iota
	// RegisterNamedPools registers the pools of [hooks.Hooks.WithPools] and [Comm.AddPool], which must be in lockstep or have a source.
	RegisterNamedPools
	// RegisterAddedPools registers only the pools of [Comm.AddPool], which must be in lockstep or have a source.
	RegisterAddedPools
	// RegisterNothing gives the engine only unregistered memory.
	RegisterNothing
)

// Features is what an engine's ranks have agreed on, and what the engine can do beyond [Engine].
// The zero Features claims no extra ability, and registers all memory. An engine that is built on NVLS must choose its Registration.
type Features struct {
	Registration Registration

	// Alert tells peers, without a [Link], that this rank is about to be revoked. Once it returns, their
	// [Engine.Err] gives the notice, or they have no lease. It must bound its own wait. It may be nil.
	Alert func(notice PeerError)
	// OneMachine says that Alert reaches every rank.
	OneMachine bool
	// Leased is [Link.Leased] for an engine whose Alert reaches other machines by itself. It may be nil.
	Leased func() (bool, error)

	// RegisterSpan is as in [hooks.SpanTarget], for up to LongestSpan segments. If it is nil, the engine takes no spans.
	RegisterSpan func([]alloc.Segment) (hooks.Handle, error)
	LongestSpan  int

	// RegisterWindow makes a window of a registered segment, together with the other ranks, and reports
	// false if the library has none. The window ends when the segment is deregistered. It may be nil.
	RegisterWindow func(context.Context, alloc.Segment) (bool, error)

	// AllToAll says that the engine takes an all-to-all as one [Task], which it may run on the copy engines.
	AllToAll bool

	// PeersStopped reports, without waiting, whether every rank that could write to this rank's memory has stopped its
	// work for good. It is called after the engine has ended, so it should not keep the engine from being collected.
	// If it is nil, the blocks of failed work are never reused.
	PeersStopped func() bool

	// Abandon is called in place of [Engine.Abort] if a graph with the engine's collectives still existed, or still ran, at the
	// revoke. It is for a library that cannot safely be destroyed then, and reports whether it has left its own memory allocated. It may be nil.
	Abandon func() (leaked bool, err error)
}

// Featured is an [Engine] that has features. It is asked once, in [Attach].
type Featured interface{ Features() Features }

// EngineOptions is the options that an engine must heed before it calls [Attach].
type EngineOptions struct {
	// Each field is set by the [Option] of the same name, or of that name after With, and is otherwise zero.
	Link           Link
	Members        []int
	NoRegistration bool
	CopyEngines    bool
	Fabric         func(device.Info) (device.Fabric, error)
}

// ReadOptions returns what the options mean for an engine.
func ReadOptions(options ...Option) EngineOptions {
	var s settings
	s.apply(options)
	return EngineOptions{s.link, s.members, s.noRegistration, s.copyEngines, s.fabric}
}

func featuresOf(engine Engine, s settings) (f Features) {
	if featured, ok := engine.(Featured); ok {
		f = featured.Features()
	}
	if s.noRegistration {
		f.Registration = RegisterNothing
	}
	return f
}

// restrict returns the hooks that a communicator is to attach through.
func (r Registration) restrict(h *hooks.Hooks) *hooks.Hooks {
	if r == RegisterAll {
		return h
	}
	return friend.Of(h).InLockstep(r == RegisterNamedPools)
}

// TakesSpans reports whether the group registers blocks that span pages. If so, its pools go on
// paging. If not, the pools that it takes keep to whole segments, and such a block from before is staged.
func (c *Comm) TakesSpans() bool { return c.features.RegisterSpan != nil }

// Registration returns which memory the ranks have agreed to register.
func (c *Comm) Registration() Registration { return c.features.Registration }
