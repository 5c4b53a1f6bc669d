package nccl

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/ncclenv"
	"github.com/segalloc/segalloc/comm/internal/ranklist"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/friend"
)

// offerFor returns the offer of a rank on the given hooks.
func (e *engine) offerFor(h *hooks.Hooks, options comm.EngineOptions) offer {
	info := e.gpu.Info()
	o := e.lib.newOffer(info)
	o.FlagID, o.CopyEngines = e.abortFlag.identity(), e.copyEngines
	switch {
	case o.Request == requestNothing || options.NoRegistration:
		o.Request = requestNothing
	case friend.Of(h).AsksForAll():
		o.Request = requestAllPools
	case friend.Of(h).NamesPools():
		o.Request = requestNamedPools
	}
	if options.Fabric != nil && info.SharesAcrossMachines && !ncclenv.Is("NCCL_MNNVL_ENABLE", 0) {
		if fabric, err := options.Fabric(info); err == nil { // A GPU that is taken to be in no fabric only registers less.
			o.Fabric = fabric
		}
	}
	return o
}

// agree has the ranks of a new communicator agree on what they register, and how they tell each other of an abort.
func (e *engine) agree(ctx context.Context, h *hooks.Hooks, id UniqueID, options comm.EngineOptions) error {
	all, err := e.exchangeOffers(ctx, e.offerFor(h, options), options)
	if err == nil {
		err = all.check()
	}
	if err != nil {
		return fmt.Errorf("agreeing on what to register: %w", err)
	}
	e.setTerms(all, h.Logger())
	e.oneMachine = all.shareAnAbortFlag()
	// Ranks on other machines reach this one only through its network card, unless there is NVLink between the machines.
	e.flagHasAllWriters = e.oneMachine || all.on(all[e.rank].Machine).shareAnAbortFlag() && !e.gpu.Info().SharesAcrossMachines
	if e.oneMachine || options.Link != nil {
		return nil
	}
	if e.link, err = e.formLink(ctx, id, options.Members); err != nil {
		return fmt.Errorf("linking ranks on several machines, which have no comm.WithLink: %w", err)
	}
	return nil
}

func (e *engine) exchangeOffers(ctx context.Context, mine offer, options comm.EngineOptions) (offers, error) {
	if e.size == 1 {
		return offers{mine}, nil
	}
	encoded, err := binary.Append(nil, binary.LittleEndian, mine)
	if err != nil {
		return nil, err
	}
	var gathered [][]byte
	if options.Link != nil { // The link needs nothing of the device, and says which ranks are missing.
		gathered, err = e.gatherOverLink(ctx, encoded, options)
	} else {
		gathered, err = e.lib.gather(ctx, e, encoded)
	}
	all := make(offers, len(gathered))
	for rank, theirs := range gathered {
		_, decodeErr := binary.Decode(theirs, binary.LittleEndian, &all[rank])
		err = errors.Join(err, decodeErr)
	}
	return all, err
}

func (e *engine) gatherOverLink(ctx context.Context, mine []byte, options comm.EngineOptions) ([][]byte, error) {
	members := options.Members
	if members == nil {
		members = ranklist.UpTo(e.size)
	}
	if len(members) != e.size || e.member != options.Link.Rank() {
		return nil, fmt.Errorf("%w: rank %d of members %v is not rank %d of the link", alloc.ErrInvalid, e.rank, members, options.Link.Rank())
	}
	byMember, err := options.Link.Meet(ctx, e.id+" offers", members, 0, mine)
	if err != nil {
		return nil, err
	}
	all := make([][]byte, e.size)
	for rank, member := range members {
		all[rank] = byMember[member]
	}
	return all, nil
}

// assumeTerms is for an adopted communicator, on which this package makes no collective call of its own. So it assumes the worst of the other ranks.
func (e *engine) assumeTerms(h *hooks.Hooks, options comm.EngineOptions) {
	e.setTerms(inSeparateProcesses(e.offerFor(h, options), min(e.size, 2)), h.Logger())
	e.terms.Spans = false
}

func (e *engine) setTerms(all offers, log *slog.Logger) {
	e.terms = termsOf(all)
	log = log.With("communicator", e.name())
	switch {
	case e.terms.Registration == comm.RegisterAddedPools:
		log.Warn("nothing is registered unless you add a lockstep pool", "reason", e.terms.Reason,
			"to_register_all", fmt.Sprintf("use NCCL %v, or set NCCL_NVLS_ENABLE=0", SpanVersion))
	case e.terms.Registration == comm.RegisterNamedPools:
		log.Warn("only the named pools are registered, so in each operation all ranks must pass blocks of those, or none", "reason", e.terms.Reason)
	case e.terms.Registration == comm.RegisterAll && all.nvlsCanHang():
		log.Warn("NVLS may be used and all pools are registered, so ranks that place blocks differently can hang")
	case !e.terms.Spans:
		log.Debug("spans are not registered", "reason", e.terms.Reason)
	}
}

// Features implements [comm.Featured].
func (e *engine) Features() comm.Features {
	f := comm.Features{Registration: e.terms.Registration, Alert: e.alert, OneMachine: e.oneMachine, Abandon: e.abandon, AllToAll: e.copyEngines}
	if e.lib.version >= windowVersion {
		f.RegisterWindow = e.registerWindow
	}
	if e.terms.Spans {
		f.RegisterSpan, f.LongestSpan = e.registerSpan, longestSpan()
	}
	if e.link != nil {
		f.Leased = e.link.leased
	}
	if e.flagHasAllWriters && e.abortFlag != nil {
		f.PeersStopped = e.abortFlag.allStopped
	}
	return f
}
