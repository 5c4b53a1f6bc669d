//go:build !linux || !amd64

package dylib

import "github.com/ebitengine/purego"

func (c *frame) call() int32 {
	result, _, _ := purego.SyscallN(uintptr(c.fn), c.args[:]...)
	return int32(result)
}
