package dylib

// Func is the address of a C function that takes up to eight integers or pointers, and returns an int.
type Func uintptr

// frame is a call, as the assembly reads it.
type frame struct {
	fn   Func
	args [8]uintptr
}

// Call calls f. It is several times cheaper than what Bind makes. The function must not call back into Go.
// A Go pointer among the arguments must be to the heap, and the caller must keep it alive.
func (f Func) Call(args ...uintptr) int32 {
	c := frame{fn: f}
	copy(c.args[:], args)
	return c.call()
}
