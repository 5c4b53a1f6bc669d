package nccl

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

// gatherBytes all-gathers slices of one length on a communicator that is not attached yet.
func gatherBytes(ctx context.Context, e *engine, mine []byte) (_ [][]byte, err error) {
	checked := e.withChecksum(e.rank, mine)
	gathered := make([]byte, len(checked)*e.size)
	scratch, err := e.gpu.Map(device.Size(len(gathered)).RoundUp(e.gpu.Info().Granularity))
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, e.gpu.Unmap(scratch)) }()
	stream, err := e.gpu.NewStream()
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, stream.Close()) }()

	done := make(chan error, 1)
	go func() { done <- e.gatherInto(ctx, gathered, checked, scratch, stream) }()
	// A rank in this process that has given up waits in its revoke for this one, so the abort flag is watched too.
	if err = poll.Until(ctx, func() (bool, error) { return len(done) > 0, e.abortFlag.err() }); err != nil && len(done) == 0 {
		err = errors.Join(err, unlessUnsupported(e.giveUpSetUp())) // That frees a launch that is blocked on a peer.
		<-done
	} else {
		err = <-done
	}
	if err != nil { // The kernel must have ended before its memory goes.
		err = e.siblings.firstSetUpError(err)
		return nil, errors.Join(err, e.abortSetUp(), stream.Synchronize(context.WithoutCancel(ctx)))
	}
	var all [][]byte
	for theirs := range slices.Chunk(gathered, len(checked)) {
		data := theirs[:len(mine)]
		if !bytes.Equal(theirs, e.withChecksum(len(all), data)) {
			return nil, fmt.Errorf("rank %d has given up, or does not make its communicator through this package", len(all))
		}
		all = append(all, data)
	}
	return all, nil
}

// withChecksum appends a checksum, since a peer's revoke ends the kernel with wrong bytes and no error.
func (e *engine) withChecksum(rank int, data []byte) []byte {
	sum := sha256.Sum256(fmt.Append(nil, e.id, rank, data))
	return slices.Concat(data, sum[:8])
}

func (e *engine) gatherInto(ctx context.Context, gathered, mine []byte, scratch device.Ptr, stream device.Stream) error {
	own := scratch.Add(device.Size(e.rank * len(mine)))
	if err := stream.Upload(own, mine); err != nil {
		return err
	}
	if err := e.call(ctx, "ncclAllGather", func() result {
		return e.api.allGather(own, scratch, uintptr(len(mine)), int32(comm.Uint8), e.handle, stream.ID())
	}); err != nil {
		return err
	}
	return stream.Download(ctx, gathered, scratch)
}

// giveUpSetUp revokes a communicator that is not attached yet. The ranks that have finished their set-up must hear of it first.
func (e *engine) giveUpSetUp() error {
	e.alert(comm.PeerError{Member: e.member, Fault: true, Reason: "its set-up has failed"})
	return e.Revoke()
}

// abortSetUp ends a communicator that is not attached yet. It can be called again.
func (e *engine) abortSetUp() (err error) {
	if !e.revoked.Load() {
		err = unlessUnsupported(e.giveUpSetUp())
	}
	return errors.Join(err, e.Abort())
}
