package peer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/segalloc/segalloc/internal/poll"
)

const (
	tick                = 10 * time.Millisecond
	streamCheckInterval = 100 * time.Millisecond
)

// noticeWait is how long, after a failure, the stream is held back so that the other ranks hear of the failure first.
// It is also how long a copy that is enqueued already goes on waiting for a receiver that lives. Only tests change it.
var noticeWait = time.Second

// start runs the goroutines that watch b until it is closed.
func (b *Buffer) start() {
	var listeners sync.WaitGroup
	for rank, p := range b.peers {
		if p.conn == nil {
			continue
		}
		listeners.Go(func() {
			_, _ = p.conn.Read(make([]byte, 1)) // nothing is ever sent
			b.mu.Lock()
			defer b.mu.Unlock()
			b.peers[rank].gone = true
		})
	}
	left := make(chan struct{})
	b.beginClose = sync.OnceFunc(func() {
		close(b.closing)
		go func() {
			b.leave()
			close(left)
		}()
	})
	go func() {
		var streamWatcher sync.WaitGroup
		streamWatcher.Go(func() { every(streamCheckInterval, left, b.checkStream) })
		every(tick, left, b.monitor)
		streamWatcher.Wait()
		b.outcome = errors.Join(b.outcome, b.release())
		listeners.Wait()
		close(b.closed)
	}()
}

// every calls f at intervals, until stop is closed.
func every(interval time.Duration, stop <-chan struct{}, f func()) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-stop:
			return
		case <-ticker.C:
			f()
		}
	}
}

// monitor looks for a failure, and after one keeps the stream from waiting for a peer.
func (b *Buffer) monitor() {
	if b.poll() != nil {
		b.unblockStream()
	}
}

// checkStream fails b if its stream has crashed, which the counters do not show. It asks the driver,
// which can block behind the very stream that the monitor has to free, so it has a goroutine of its own.
func (b *Buffer) checkStream() {
	var oldest *Work
	b.mu.Lock()
	if len(b.unfinished) > 0 {
		oldest = b.unfinished[0]
	}
	b.mu.Unlock()
	if oldest != nil && oldest.enqueued.Load() {
		_, err := oldest.end.Done()
		b.fail(err)
	}
}

// unblockStream raises the counters that the stream may be waiting for. Nobody else waits
// for them. It is repeated, since a peer's late signal lowers one again.
func (b *Buffer) unblockStream() {
	b.mu.Lock()
	defer b.mu.Unlock()
	elapsed := time.Since(b.failedAt)
	if len(b.unfinished) == 0 || elapsed < noticeWait && !b.allHaveFailed() {
		return
	}
	overdue := elapsed > min(noticeWait, b.group.Timeout())
	for _, p := range b.peers {
		if p.page != nil {
			l := &p.page.pairs[b.rank]
			l.done.Store(never)
			if (p.gone || overdue) && l.ready.Load() < l.posted.Load() {
				p.page.overtaken.Store(1)
				l.ready.Store(never)
			}
		}
	}
}

// allHaveFailed reports whether no rank's communicator can succeed any more. Until then, a
// freed stream could pass wrong data on, and the rank that got it would not know. It needs b.mu.
func (b *Buffer) allHaveFailed() bool {
	for rank, p := range b.peers {
		if rank == b.rank {
			p.page = b.page
		}
		if !p.gone && (p.page == nil || p.page.groupFailed.Load() == 0) {
			return poll.IsClosed(b.group.Done()) // an abort tells the peers first
		}
	}
	return true
}

// poll ends the works that the stream has passed, and returns why b cannot be used, if it cannot.
func (b *Buffer) poll() error {
	finished := b.finished()
	var groupErr error
	if b.alive.Err() == nil {
		groupErr = b.group.Err()
	}
	b.mu.Lock()
	var first error
	if b.alive.Err() == nil {
		first = b.recordFailure(b.checkFailure(finished, groupErr))
	}
	err := context.Cause(b.alive)
	b.endWorks(finished, err)
	b.mu.Unlock()
	b.failGroup(first)
	return err
}

// fail puts b and its communicator out of use, unless err is nil or b is out of use already.
func (b *Buffer) fail(err error) {
	b.mu.Lock()
	err = b.recordFailure(notice{dead: noRank}, err)
	b.mu.Unlock()
	b.failGroup(err)
}

// failGroup passes what recordFailure has returned on to the communicator.
func (b *Buffer) failGroup(first error) {
	if first == nil {
		return
	}
	b.group.Fail(first)
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.page != nil {
		b.page.groupFailed.Store(1)
	}
}

// recordFailure returns err, named, if it is b's first failure, and nil if not. It needs b.mu.
func (b *Buffer) recordFailure(n notice, err error) error {
	if err == nil || poll.IsClosed(b.alive.Done()) {
		return nil
	}
	if b.page != nil {
		b.page.post(n)
	}
	err = fmt.Errorf("%s: %w", b.name, err)
	b.failedAt = time.Now()
	b.end(err)
	return err
}

// finished returns the number of the last permute that the stream is known to have passed.
func (b *Buffer) finished() (seq uint64) {
	b.mu.Lock()
	if b.page != nil {
		defer b.mu.Unlock()
		return b.page.finished.Load()
	}
	works := slices.Clone(b.unfinished)
	b.mu.Unlock()
	for _, w := range works {
		if !w.enqueued.Load() {
			break
		}
		if done, err := w.end.Done(); !done {
			b.fail(err)
			break
		}
		seq = w.seq
	}
	return seq
}

// endWorks ends the works up to finished. It needs b.mu.
func (b *Buffer) endWorks(finished uint64, outcome error) {
	for len(b.unfinished) > 0 && b.unfinished[0].seq <= finished {
		w := b.unfinished[0]
		b.unfinished[0], b.unfinished = nil, b.unfinished[1:]
		b.freeEvents = append(b.freeEvents, w.end)
		w.hold.Release() // peers write only to b's own block, which has its own hold
		w.err = outcome
		w.endOutcome()
		w.endEarlierReads()
		w.over.Store(true)
		if len(b.unfinished) > 0 {
			b.unfinished[0].since = time.Now()
		}
	}
}
