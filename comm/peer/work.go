package peer

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/failure"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/poll"
)

// Work is a permute that has been enqueued. It need not be waited for.
type Work struct {
	buffer   *Buffer
	seq      uint64
	from, to int       // ranks, or noRank
	since    time.Time // when it became the oldest; guarded by Buffer.mu
	hold     *alloc.Hold
	outcome  *alloc.Hold // It holds no block, and tells the streams that have waited whether the permute has failed.
	// earlierReads holds no block. It tells the caller's stream whether the sender's copy may have overwritten
	// recv while the stream's earlier work was still reading it. It is nil unless this rank receives by copy.
	earlierReads *alloc.Hold
	relayed      *comm.Work // nil if the communicator has no part in it

	detect        bool
	senderDetects atomic.Bool
	stuck         *StuckError // the last diagnosis before any failure; guarded by Buffer.mu

	end      device.Event // a later work's, once this one is over
	enqueued atomic.Bool  // end has been recorded
	over     atomic.Bool  // the stream has passed it
	err      error        // read after over
}

// Done reports, without waiting, whether this rank's part has finished well: send has
// been read and recv written. An error means that it has failed, or cannot finish.
func (w *Work) Done() (bool, error) {
	if !w.over.Load() {
		_, err := w.end.Done() // counters do not show a stream that has crashed
		w.buffer.fail(err)
		if err = w.buffer.poll(); !w.over.Load() {
			return false, err
		}
	}
	if w.err != nil || w.relayed == nil {
		return w.err == nil, w.err
	}
	return w.relayed.Done()
}

// Wait blocks until the permute has finished or failed, or ctx ends. The end of
// ctx does not stop the permute: aborting the communicator does.
func (w *Work) Wait(ctx context.Context) error {
	return poll.Until(ctx, w.Done)
}

// Before has later work on s wait for the permute, where nil is the default stream.
// It does not block. If the permute fails, s goes on, with undefined bytes in recv. Its Download and
// Synchronize then return the failure, until [Buffer.Close] has returned it too; see [alloc.Stream.ClearFailure].
func (w *Work) Before(s *alloc.Stream) error {
	b := w.buffer
	s, err := b.alloc.Resolve(s)
	if err == nil && s.Capturing() != nil {
		err = fmt.Errorf("the stream is %w", alloc.ErrCapturing)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", b.name, err)
	}
	friend.Of(w.outcome).AwaitedBy(s, b.source, w.seq)
	if w.relayed != nil {
		if err := w.relayed.Before(s); err != nil {
			return err
		}
	}
	// If w ends meanwhile, s may wait for a later permute, which has been enqueued whole.
	if !w.over.Load() {
		if err = s.Raw().Wait(w.end); err != nil {
			err = fmt.Errorf("%s: %w", b.name, err)
		}
		if err = cmp.Or(context.Cause(b.alive), err); !w.over.Load() {
			return err
		}
	}
	return w.err
}

// endOutcome follows the setting of w.err. It needs the buffer's lock.
func (w *Work) endOutcome() {
	if w.err == nil {
		w.outcome.Release()
		return
	}
	friend.Of(w.outcome).Fail(w.buffer.sharedFailure(w.err))
}

// watchEarlierReads makes s report the buffer's failure if the sender does not wait for the work that is on s now.
//
// The hold is polled only on behalf of work that has come after this point of s, and has ended.
// So the earlier work has ended too, and it is sound unless a sender has overtaken it by then.
func (w *Work) watchEarlierReads(s *alloc.Stream) {
	b := w.buffer
	w.earlierReads = alloc.NewHold(b.name, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		if !w.over.Load() {
			w.endEarlierReads()
		}
	})
	friend.Of(w.earlierReads).AwaitedBy(s, b.readSource, w.seq)
}

// endEarlierReads needs the buffer's lock. Only its first call counts.
func (w *Work) endEarlierReads() {
	switch b := w.buffer; {
	case w.earlierReads == nil:
	case b.page.overtaken.Load() == 0:
		w.earlierReads.Release()
	default:
		cause := cmp.Or(context.Cause(b.alive), fmt.Errorf("%s: %w", b.name, comm.ErrAborted))
		friend.Of(w.earlierReads).Fail(b.sharedFailure(cause))
	}
}

// sharedFailure returns the one record that all of b's failed work has. The first error stays. It needs b.mu.
func (b *Buffer) sharedFailure(err error) *permuteFailure {
	if b.failure == nil {
		b.failure = &permuteFailure{err: err}
	}
	return b.failure
}

// permuteFailure is the [failure.Record] of a buffer's failed permutes.
type permuteFailure struct {
	err               error
	reported, handled atomic.Bool
}

func (f *permuteFailure) Report() error {
	f.reported.Store(true)
	return f.err
}

func (f *permuteFailure) Cause() error         { return f.err }
func (f *permuteFailure) Reported() bool       { return f.reported.Load() }
func (f *permuteFailure) Handled() bool        { return f.handled.Load() }
func (f *permuteFailure) Peers() failure.Peers { return failure.Unknown }
