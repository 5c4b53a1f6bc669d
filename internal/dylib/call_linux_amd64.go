package dylib

import "unsafe"

// purego.SyscallN copies 32 arguments three times and allocates, which costs more than
// the driver takes to record an event. This enters C the same way, with only what is needed.

//go:linkname cgocall runtime.cgocall
//go:noescape
func cgocall(fn uintptr, arg unsafe.Pointer) int32

// trampoline is the address of a C function that makes the call in a frame.
var trampoline uintptr

func (c *frame) call() int32 { return cgocall(trampoline, unsafe.Pointer(c)) }
