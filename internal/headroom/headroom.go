// Package headroom says how much more memory the process can take. Go has no error for running out of memory,
// so the readers of files ask here first, and the command tells the garbage collector.
package headroom

// unbounded is more memory than there is.
const unbounded = 1 << 60

// Bytes returns how much more memory the process can take, under its resource limits, its
// control group and the machine's size. Going over would end it, with no error to return.
// Only on Linux is that known.
func Bytes() int64 { return headroom() }
