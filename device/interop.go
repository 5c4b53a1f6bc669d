package device

// Interop is a [Device] whose streams other libraries can make. Those libraries may
// capture or destroy a stream without notice, and the driver may then give its handle to another.
//
// A handle that is passed to a method must be that of a stream that exists: a driver crashes on any other.
type Interop interface {
	// WrapStream returns a stream for a handle. Closing it leaves the original alive.
	WrapStream(StreamID) (Stream, error)
	// Inspect tells what a handle stands for now. It breaks no capture.
	Inspect(StreamID) (StreamState, error)
	// Idle reports whether a stream that is not being captured has finished all its work.
	Idle(StreamID) (bool, error)
	// AfterGraph has f called on a goroutine of its own once the graph that a stream is
	// being captured into has been destroyed, with all its executables, and their launches have finished.
	AfterGraph(id StreamID, f func()) error
	// Synchronize waits for the work of all streams, destroyed ones too. It cannot be cancelled, and it breaks any capture that is under way.
	Synchronize() error
}

// StreamState is what a stream's handle stands for at one moment.
type StreamState struct {
	// Serial differs between two streams that have had the same handle. It is zero during a capture, when the driver does not tell.
	Serial uint64
	// Capture identifies the capture that the stream is in. It is zero if there is none.
	Capture uint64
}
