package history

import (
	"cmp"
	"maps"
	"slices"

	"github.com/segalloc/segalloc/internal/lease"
	"github.com/segalloc/segalloc/snapshot"
)

// leastEnded is how many ended registrations even a short history has room for. One
// communicator that closes ends a registration for every segment, and makes no event.
const leastEnded = 1 << 16

// Registered records that the holder of a lease has registered its segment. The recorder keeps
// the registrations in force even without a history, because one can start at any time.
func (r *Recorder) Registered(l *lease.Lease) {
	seg := l.Segment()
	begun := snapshot.Registration{Holder: l.Holder().Name, Segment: seg.ID, Addr: seg.Addr, Size: seg.Size}
	r.mu.Lock()
	defer r.mu.Unlock()
	begun.From = r.seq.Load() + 1
	if r.current().store != nil {
		begun.FromUnixMicro = r.clock.unixMicro()
	}
	r.inForce[l] = begun
}

// Deregistered records that the holder of a lease no longer has its segment registered. It does nothing if the holder never had.
func (r *Recorder) Deregistered(l *lease.Lease) {
	r.mu.Lock()
	defer r.mu.Unlock()
	ended, wasInForce := r.inForce[l]
	delete(r.inForce, l)
	s := r.current().store
	if !wasInForce || s == nil {
		return
	}
	newest := r.seq.Load()
	ended.Until = newest + 1
	ended.UntilUnixMicro = r.clock.unixMicro()
	s.ended = append(s.ended, ended)
	s.trim(newest)
	s.trimEnded()
}

// InForce reports whether the holder of a lease has its segment registered now.
func (r *Recorder) InForce(l *lease.Lease) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, inForce := r.inForce[l]
	return inForce
}

// trimEnded drops the registrations that ended before the oldest event, and those that there is no room for.
func (s *store) trimEnded() {
	for len(s.ended) > 0 && (s.ended[0].Until < s.oldest || len(s.ended) > max(s.capacity, leastEnded)) {
		s.lostUntil = s.ended[0].Until
		s.ended = s.ended[1:]
	}
}

// addRegistrations completes a trace of the store's events. The caller holds r.mu.
func (r *Recorder) addRegistrations(t *snapshot.Trace, s *store) {
	s.trimEnded()
	t.RegistrationsFrom = max(s.oldest, s.lostUntil)
	t.Registrations = append(t.Registrations, s.ended...)
	t.Registrations = slices.AppendSeq(t.Registrations, maps.Values(r.inForce))
	slices.SortStableFunc(t.Registrations, func(x, y snapshot.Registration) int {
		return cmp.Or(cmp.Compare(x.From, y.From), cmp.Compare(x.FromUnixMicro, y.FromUnixMicro),
			cmp.Compare(x.Segment, y.Segment), cmp.Compare(x.Holder, y.Holder))
	})
}
