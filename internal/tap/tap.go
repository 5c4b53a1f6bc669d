// Package tap lets the stress harness stand between a communicator and its engine,
// whichever package makes the two.
package tap

// Point is kept with an allocator's hooks, as their companion. E is comm.Engine,
// which cannot be named here since package comm imports this one.
type Point[E any] struct {
	// Wrap, if not nil, returns what stands for an engine that is being attached.
	Wrap func(name string, engine E) E
}
