// Package failure is how a communicator tells the allocator what has become of work that has failed.
package failure

// Peers says whether the other ranks can still write to the blocks of failed work. The values rise from the safest to the least safe.
type Peers uint8

// The answers. Only MayWrite can change, and it changes to Stopped.
const (
	Stopped  Peers = iota // No peer can write to the blocks any more.
	MayWrite              // A peer has not stopped yet.
	Unknown               // There will never be a way to tell.
)

// Record is one failure, which all the work that it has ended shares. The allocator keeps it for
// as long as a block or a stream needs it, so it must not refer to the communicator.
type Record interface {
	// Report returns the error for the program. It is called with no lock held.
	Report() error

	// The other methods must not wait or call the allocator.

	Cause() error
	// Reported reports whether the program has been given the failure as an error.
	Reported() bool
	// Handled reports whether the program has dealt with the failure.
	Handled() bool
	Peers() Peers
}

// Source tells one communicator, or one peer buffer, from any other. Once a piece of its work has failed, all its later work fails.
type Source struct{ _ byte }

// Work is work that a stream has waited for.
type Work interface {
	// Ended asks the work's owner, without waiting, whether the work has ended.
	Ended() bool
	// Failure returns nil unless the work is known to have failed.
	Failure() Record
}
