package peer

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/segalloc/segalloc/comm"
)

// checkFailure looks for a failure, and returns the account of it that says most. It needs b.mu.
func (b *Buffer) checkFailure(finished uint64, groupErr error) (notice, error) {
	// The counters are read before the notices. A peer posts its notice before it raises counters, so a raised one is never taken for progress.
	var slow *Work // has used half its time: a collective that was issued before it may time out first
	var late bool
	var stuck *StuckError
	if len(b.unfinished) > 0 {
		w, timeout := b.unfinished[0], b.group.Timeout()
		if age := time.Since(w.since); w.seq > finished && age > timeout/2 {
			slow, late, stuck = w, age > timeout, b.diagnose(w)
		}
	}
	plain, cause := notice{dead: noRank}, groupErr
	for rank, p := range b.peers {
		if p.page == nil {
			continue
		}
		switch n, hasFailed := p.page.read(); {
		case n.dead != noRank:
			return n, b.peerError(n.dead, true)
		case n.stuck != nil:
			return n, fmt.Errorf("%w: %w", b.peerError(rank, false), n.stuck)
		case hasFailed:
			cause = cmp.Or(cause, b.peerError(rank, false))
		case p.gone && p.page.state.Load() == stateOpen:
			return notice{dead: rank}, b.peerError(rank, true)
		}
	}
	if slow == nil {
		return plain, cause
	}
	if cause == nil { // a failure sets streams moving, so only a diagnosis from before it counts
		slow.stuck = stuck
	}
	switch stuck = slow.stuck; {
	case late && stuck != nil:
		return notice{stuck, noRank}, stuck
	case late:
		return plain, fmt.Errorf("%s has not ended in %v: %w", b.describe(slow), b.group.Timeout(), comm.ErrTimeout)
	case cause == nil:
		return plain, nil
	case stuck == nil:
		return plain, fmt.Errorf("%w; %s had not ended", cause, b.describe(slow))
	case errors.Is(cause, comm.ErrTimeout):
		return notice{stuck, noRank}, fmt.Errorf("%w; %w", cause, stuck)
	default:
		return plain, fmt.Errorf("%w; %s had not ended: %v", cause, b.describe(slow), stuck.Stage)
	}
}

// describe names w's copies, of which the communicator's record has nothing.
func (b *Buffer) describe(w *Work) string {
	switch to, from := b.Copies(w.to), b.Copies(w.from); {
	case to && from:
		return fmt.Sprintf("permute %d, which copies to rank %d and from rank %d,", w.seq, w.to, w.from)
	case to:
		return fmt.Sprintf("permute %d, which copies to rank %d,", w.seq, w.to)
	case from:
		return fmt.Sprintf("permute %d, which copies from rank %d,", w.seq, w.from)
	default:
		return fmt.Sprintf("permute %d", w.seq)
	}
}

func (b *Buffer) peerError(rank int, died bool) error {
	return &comm.PeerError{Member: b.group.Members()[rank], Died: died, Fault: true}
}
