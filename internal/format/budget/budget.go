// Package budget bounds the memory that reading a file may take.
//
// There is no largest file. A file earns memory in proportion to its size as it is
// read, so that a small one cannot take much, however it is packed and whatever it repeats.
package budget

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/headroom"
)

// Base is the memory that any file may take. Only tests change it.
var Base int64 = 256 << 20

// PerByte is how much more it may take for each byte of it that has been
// read. Real snapshots take 3 times their size, and 40 times if they are gzipped.
const PerByte = 128

// small is how much may be taken without asking the system what there is.
const small = 16 << 20

// ErrLimit is behind every refusal of a file for its size or depth.
var ErrLimit = errors.New("over a limit")

// Budget counts a file's bytes and the memory that they took. The nil Budget has no bounds.
type Budget struct {
	earned atomic.Int64
	own    atomic.Bool
	worked int64
	spent  int64
	room   int64 // what the process can spare; 0 until it matters
	err    error
}

// Earn notes that n more bytes of the file have been read. Any goroutine may call it.
func (b *Budget) Earn(n int) {
	if b != nil {
		b.earned.Add(int64(n) * PerByte)
	}
}

// SetOwn notes that the file begins as those that segalloc writes do. Such a file must open in every
// later release, so it is held only to the limits that its writer kept to, and those must never tighten.
func (b *Budget) SetOwn() { b.own.Store(true) }

// Own reports whether SetOwn has been called. Any goroutine may call it.
func (b *Budget) Own() bool { return b != nil && b.own.Load() }

// Spend notes that n bytes are about to be taken, and reports whether they may be.
// Once it has refused, it always does.
func (b *Budget) Spend(n int) bool {
	if b == nil {
		return true
	}
	if b.spent += int64(n); b.spent > min(small, Base) && b.err == nil {
		b.check()
	}
	return b.err == nil
}

// Work notes something that takes time and no memory, and reports whether reading may go on.
// A file may cause as much work as it may take memory, at about a nanosecond for a byte.
func (b *Budget) Work(n int) bool {
	if b == nil {
		return true
	}
	if b.worked += int64(n); b.worked > Base+b.earned.Load() && b.err == nil {
		b.err = b.outOfProportion()
	}
	return b.err == nil
}

// Foresee refuses already if n more bytes would be out of proportion, without taking them.
func (b *Budget) Foresee(n int) {
	if b != nil && b.spent+int64(n) > Base+b.earned.Load() && b.err == nil {
		b.err = b.outOfProportion()
	}
}

func (b *Budget) outOfProportion() error {
	earned := b.earned.Load()
	return fmt.Errorf("%w: %v of the file expands to more than %v, as a bomb does and no real snapshot; if it is gzipped and genuine, unpack it first",
		ErrLimit, device.Size(earned/PerByte), device.Size(Base+earned))
}

func (b *Budget) check() {
	if b.room == 0 {
		b.room = small + headroom.Bytes()/4*3 // the rest is for garbage
	}
	if b.Foresee(0); b.err == nil && b.spent > b.room {
		b.err = fmt.Errorf("%w: the file would take more than the %v of memory that this process can spare", ErrLimit, device.Size(b.room))
	}
}

// Err says why Spend refused, if it has.
func (b *Budget) Err() error {
	if b == nil {
		return nil
	}
	return b.err
}
