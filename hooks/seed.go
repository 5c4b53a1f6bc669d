package hooks

// A seed is the segments that are there when a target attaches or adds a pool. A new
// segment queues behind them, and they can be thousands, so no allocation waits for it then.

func (at *Attachment) beginSeed() {
	at.mu.Lock()
	defer at.mu.Unlock()
	at.behind = true
	at.signalChange()
}

// endSeed has allocations wait again. If the worker is still behind, they wait again only once it has caught up.
func (at *Attachment) endSeed() {
	at.mu.Lock()
	defer at.mu.Unlock()
	at.behind = at.working && at.handled < at.offered
	at.signalChange()
}

// awaitSeed has the worker register the seed, waits a bounded time for that, and ends the seed.
func (at *Attachment) awaitSeed() {
	defer at.endSeed()
	at.mu.Lock()
	defer at.mu.Unlock()
	offered := at.offered
	at.startWorker()
	at.awaitChange(func() bool { return at.handled >= offered || !at.usable() }) // Whoever takes the lock registers the rest.
}
