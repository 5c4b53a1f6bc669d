package alloc

// takeOver serves the request from the smallest idle segment that suits it on another
// of the pool's streams, once that stream is done with it. It stays mapped and registered.
func (m *miss) takeOver(idle []candidate) (found bool, err error) {
	h := m.heap
	var best []candidate
	h.mu.Lock()
	for _, c := range idle {
		if c.pool == h.pool && c.heap != h && h.suits(m.request, c) && (best == nil || c.tighterThan(best[0])) {
			best = []candidate{c}
		}
	}
	h.mu.Unlock()
	if best == nil || !m.outwait(best) {
		return false, nil
	}
	if h.policy == Lean {
		m.noteRepeat()
		m.grant(m.stalled)
	}

	seg, from := best[0].segment, best[0].heap
	m.mu.Lock()
	if err := h.checkOpen(); err != nil || seg.heap != from {
		m.mu.Unlock()
		return false, err
	}
	from.mu.Lock()
	h.mu.Lock()
	defer h.unlock()
	if found = seg.idle() && !seg.spoiled && !h.pool.anchored() && from.stream.timeline.passed(seg.idleSince); found {
		from.disown(seg)
		seg.heap = h
		m.take(h.adopt(seg))
		for _, c := range h.pool.accounts() {
			c.counters.Handovers++
		}
	}
	from.mu.Unlock()
	if found && from.stream.finished {
		m.forgetEmpty() // it locks only heaps that are closed, which h is not
	}
	m.mu.Unlock()
	return found, nil
}

// tighterThan prefers the newer among equals.
func (c candidate) tighterThan(other candidate) bool {
	return c.Size < other.Size || c.Size == other.Size && c.ID > other.ID
}
