package tree

import (
	"os"
	"syscall"
	"unsafe"
)

// Make is make for a slice that may be large and is about to be filled. It asks for huge
// pages, because faulting small ones in would take a third of the time of a read.
func Make[T any](n int) []T {
	const hugePage = 2 << 20
	items := make([]T, n)
	var item T
	if size := n * int(unsafe.Sizeof(item)); size >= hugePage {
		memory := unsafe.Slice((*byte)(unsafe.Pointer(&items[0])), size)
		toPage := -uintptr(unsafe.Pointer(&items[0])) % uintptr(os.Getpagesize())
		_ = syscall.Madvise(memory[toPage:], syscall.MADV_HUGEPAGE) // it is only advice
	}
	return items
}
