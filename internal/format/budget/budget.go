// Package budget bounds what reading a file may cost.
//
// There is no largest file. A file has an allowance for each of three costs: the bytes that it unpacks to, the memory
// that it takes, and the work that takes no memory. Each grows as the file is read, so that a small file
// cannot cost much, however it is packed and whatever it repeats.
package budget

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/headroom"
)

// Base is what each allowance starts at. It is the memory of about ten million events. Only tests change it.
var Base int64 = 2 << 30

// These say how much an allowance grows with each byte of the file.
// Earlier releases padded their files up to the last two ratios, so those may never be lowered.
const (
	unpackedPerByte    = 40  // Real pickles and profiler traces unpack to less, and a plain bomb to 1,000 times its size.
	ownUnpackedPerByte = 500 // segalloc's JSON spells out every stack, and unpacks to 200 times its size.
	costPerByte        = 128 // Real snapshots take 3 times their size in memory, and up to 80 times if they are gzipped.
)

// small is how much memory may be taken without asking the system what there is.
const small = 16 << 20

// ErrLimit is behind every refusal of a file for its size or depth.
var ErrLimit = errors.New("over a limit")

// Budget counts a file's bytes and what they have cost. It is not safe for concurrent use. The nil Budget has no bounds.
type Budget struct {
	read                    int64 // This counts the bytes of the file as it is stored.
	unpacked, spent, worked int64
	room                    int64 // This is the memory that the process can spare, or 0 until that matters.
	own                     bool
	err                     error
}

// SetOwn notes that the file begins as those that segalloc writes do, so that it may unpack further than others.
func (b *Budget) SetOwn() { b.own = true }

// Earn notes that n more bytes of the file have been read.
func (b *Budget) Earn(n int) {
	if b != nil {
		b.read += int64(n)
	}
}

// Unpack notes that the file has been unpacked to n more bytes, and reports whether reading may go on.
func (b *Budget) Unpack(n int) bool {
	if b == nil {
		return true
	}
	b.unpacked += int64(n)
	if b.own {
		return b.allow(b.unpacked, ownUnpackedPerByte)
	}
	return b.allow(b.unpacked, unpackedPerByte)
}

// Spend notes that n bytes of memory are about to be taken, and reports whether they may be.
// Once the budget has refused anything, it refuses everything.
func (b *Budget) Spend(n int) bool {
	if b == nil {
		return true
	}
	b.spent += int64(n)
	if b.allow(b.spent, costPerByte) && b.spent > small {
		b.checkRoom()
	}
	return b.err == nil
}

// Work notes something that takes about n nanoseconds and no memory, and reports whether reading may go on.
func (b *Budget) Work(n int) bool {
	if b == nil {
		return true
	}
	b.worked += int64(n)
	return b.allow(b.worked, costPerByte)
}

// Foresee refuses already if n more bytes of memory would be beyond the allowance. It does not count them.
func (b *Budget) Foresee(n int) {
	if b != nil {
		b.allow(b.spent+int64(n), costPerByte)
	}
}

// allow refuses if a cost is beyond its allowance, and reports whether reading may go on.
func (b *Budget) allow(cost, perByte int64) bool {
	if cost > Base+perByte*b.read && b.err == nil {
		b.refuse(perByte)
	}
	return b.err == nil
}

func (b *Budget) refuse(perByte int64) {
	b.err = fmt.Errorf("%w: %v of the file expands to more than %v, as a bomb does; if it is gzipped and genuine, unpack it first",
		ErrLimit, device.Size(b.read), device.Size(Base+perByte*b.read))
}

func (b *Budget) checkRoom() {
	if b.room == 0 {
		b.room = small + headroom.Bytes()/4*3 // The rest is for garbage.
	}
	if b.spent > b.room {
		b.err = fmt.Errorf("%w: the file would take more than the %v of memory that this process can spare", ErrLimit, device.Size(b.room))
	}
}

// Err says why the budget has refused, if it has.
func (b *Budget) Err() error {
	if b == nil {
		return nil
	}
	return b.err
}
