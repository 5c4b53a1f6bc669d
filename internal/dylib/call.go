package dylib

import "github.com/ebitengine/purego"

// Func is the address of a C function that takes integers or pointers, and returns an int.
type Func uintptr

// Call calls f. It is cheaper than what Bind makes, since it uses no reflection.
//
// To pass a Go pointer, write uintptr(unsafe.Pointer(p)) in the call expression itself, as for
// [purego.SyscallN]. Only then does the compiler keep *p alive and in place until the call returns.
//
//go:uintptrescapes
func (f Func) Call(args ...uintptr) int32 {
	result, _, _ := purego.SyscallN(uintptr(f), args...)
	return int32(result)
}
