package peer

import "github.com/segalloc/segalloc/comm"

// diagnose says where w is stuck, if the detector was on for it and can tell. It
// looks first at what the stream does first. It needs b.mu.
func (b *Buffer) diagnose(w *Work) *StuckError {
	if !w.detect {
		return nil
	}
	if b.Copies(w.to) {
		sender, receiver := &b.page.pairs[w.to], &b.peers[w.to].page.pairs[b.rank]
		if stage := stageOf(w.seq, sender, receiver, true); stage != 0 {
			return &StuckError{w.seq, comm.Pair{From: b.rank, To: w.to}, stage}
		}
	}
	if b.Copies(w.from) {
		sender, receiver := &b.peers[w.from].page.pairs[b.rank], &b.page.pairs[w.from]
		watched := w.senderDetects.Load() || sender.watched.Load() == w.seq
		if stage := stageOf(w.seq, sender, receiver, watched); stage != 0 {
			return &StuckError{w.seq, comm.Pair{From: w.from, To: b.rank}, stage}
		}
	}
	return nil
}

// stageOf returns 0 for a transfer that is done, or that an unwatched sender may have begun.
func stageOf(seq uint64, sender, receiver *pairCounters, watched bool) Stage {
	switch {
	case sender.done.Load() >= seq:
		return 0
	case receiver.ready.Load() < seq:
		return ReceiverNotReady
	case sender.started.Load() >= seq:
		return CopyUnfinished
	case watched || sender.sent.Load() < seq:
		return SenderNotStarted
	default:
		return 0
	}
}
