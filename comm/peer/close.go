package peer

import (
	"context"
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/poll"
)

// Close waits for this rank's permutes, and for every rank to close. It then unmaps
// the peers' blocks, and lets go of its own. The caller's own work on addresses from
// [Buffer.Memory] must have finished. It is a collective of the communicator: ranks that
// close their buffers in different orders fail.
//
// After a failure it waits for no other rank, and returns that failure. The block is then tainted, since
// nothing tells this rank when the peers have stopped using their addresses of it. Once it is freed,
// it is never handed out again, and its memory is released when nothing else in its segment is in use.
//
// If ctx ends first, the buffer fails. It is still given back as soon as its stream
// is idle, and Close can be called again to wait for that.
func (b *Buffer) Close(ctx context.Context) error {
	b.beginClose()
	select {
	case <-b.alive.Done():
	case <-ctx.Done():
		b.fail(fmt.Errorf("closing: %w", context.Cause(ctx)))
	}
	ctx, cancel := context.WithTimeout(ctx, noticeWait+b.alloc.Timeout())
	defer cancel()
	if err := poll.Closed(ctx, b.closed); err != nil {
		return errors.Join(context.Cause(b.alive), fmt.Errorf("%s: %w: %w", b.name, alloc.ErrBusy, err))
	}
	if b.failure != nil { // The buffer has closed, so nothing else changes the field.
		b.failure.handled.Store(true)
	}
	return b.outcome
}

// leave is the part of closing that needs the monitor: it ends once the stream is idle and b is no longer alive.
func (b *Buffer) leave() {
	b.turn <- struct{}{}
	err := b.after.Record(b.stream.Raw())
	if err == nil {
		err = poll.Until(context.Background(), b.after.Done)
	}
	b.fail(err)
	if b.poll() == nil {
		b.mu.Lock()
		if b.page != nil && b.alive.Err() == nil {
			b.page.state.Store(stateLeaving)
		}
		b.mu.Unlock()
		b.fail(b.awaitAllClosing())
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.outcome = context.Cause(b.alive); b.outcome != nil {
		b.hold.Taint()
	}
	b.end(errClosed)
	b.endWorks(never, b.outcome)
}

// awaitAllClosing waits for every rank to close this very buffer.
func (b *Buffer) awaitAllClosing() error {
	word := b.layout.ranks[0].Nonce
	words, err := b.group.Exchange(b.alive, []byte(word))
	for rank, theirs := range words {
		if err == nil && string(theirs) != word {
			err = fmt.Errorf("closing: %w", errOtherCall(rank))
		}
	}
	return err
}

// release gives back all that b holds. Its stream must be idle, and the monitor stopped.
func (b *Buffer) release() error {
	var errs []error
	for rank := range b.peers {
		errs = append(errs, b.drop(&b.peers[rank]))
	}
	b.mu.Lock()
	own := remote{page: b.page}
	b.page = nil
	b.mu.Unlock()
	errs = append(errs, b.drop(&own))
	if b.stream != nil { // Map can fail before it makes the stream.
		errs = append(errs, b.stream.Close())
	}
	for _, conn := range b.served {
		errs = append(errs, conn.Close())
	}
	for _, e := range b.events {
		errs = append(errs, e.Close())
	}
	b.hold.Release()
	return errors.Join(errs...)
}

// drop gives back what r has. It takes b.mu.
func (b *Buffer) drop(r *remote) error {
	b.mu.Lock()
	had := *r
	*r = remote{}
	b.mu.Unlock()
	errs := []error{had.memory.Unmap()}
	if had.page != nil {
		errs = append(errs, b.sharer.UnmapHost(had.page.ptr))
	}
	if had.conn != nil {
		errs = append(errs, had.conn.Close())
	}
	return errors.Join(errs...)
}
