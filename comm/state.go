package comm

import "sync/atomic"

// phase is how far a communicator has got. The package comment has the diagram.
type phase uint32

const (
	attaching phase = iota // Attach is registering the segments there are. An adopted communicator is never aborted in this phase.
	running                // The application has the communicator.
	revoked                // The peers have been told, and the engine's work is being stopped.
	destroyed              // The engine has had its last call.
	released               // The stream, the events and the scratch memory have been given back.
)

// state is a communicator's life cycle: a phase, which only rises, and a failure, which is set at most once. It is safe for concurrent use.
type state struct {
	phase    atomic.Uint32
	failure  atomic.Pointer[groupFailure]
	inRevoke atomic.Bool // The engine's Revoke has been called, and has not returned.

	attached chan struct{} // It is closed once Attach has set every field. The hooks can call the communicator before that.
	failed   chan struct{} // It is closed once the failure is set.
}

func (s *state) reached(p phase) bool { return phase(s.phase.Load()) >= p }

// advance moves on to a phase, unless the communicator has got further already.
func (s *state) advance(to phase) {
	for from := s.phase.Load(); from < uint32(to) && !s.phase.CompareAndSwap(from, uint32(to)); {
		from = s.phase.Load()
	}
}

func (s *state) hasFailed() bool { return s.failure.Load() != nil }
