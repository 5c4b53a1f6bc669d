// Package element converts between numbers and the bytes of one element.
package element

import (
	"encoding/binary"
	"math"

	"github.com/segalloc/segalloc/comm"
)

var native = binary.NativeEndian

// Append adds x to b, as an element of type t. An integer must be whole, and fit.
func Append(b []byte, t comm.DataType, x float64) []byte {
	var bits uint64
	switch {
	case t == comm.Float64:
		bits = math.Float64bits(x)
	case t == comm.Float32:
		bits = uint64(math.Float32bits(float32(x)))
	case t.IsFloat():
		bits = uint64(formats[t].narrow(x))
	case x < 0:
		bits = uint64(int64(x))
	default:
		bits = uint64(x)
	}
	switch t.Size() {
	case 1:
		return append(b, byte(bits))
	case 2:
		return native.AppendUint16(b, uint16(bits))
	case 4:
		return native.AppendUint32(b, uint32(bits))
	default:
		return native.AppendUint64(b, bits)
	}
}

// At returns the i-th element of b, which are of type t.
func At(b []byte, t comm.DataType, i int) float64 {
	b = b[i*int(t.Size()):]
	switch t {
	case comm.Int8:
		return float64(int8(b[0]))
	case comm.Int32:
		return float64(int32(native.Uint32(b)))
	case comm.Uint32:
		return float64(native.Uint32(b))
	case comm.Int64:
		return float64(int64(native.Uint64(b)))
	case comm.Uint64:
		return float64(native.Uint64(b))
	case comm.Float32:
		return float64(math.Float32frombits(native.Uint32(b)))
	case comm.Float64:
		return math.Float64frombits(native.Uint64(b))
	case comm.Float16, comm.BFloat16:
		return formats[t].widen(native.Uint16(b))
	case comm.Float8E4M3, comm.Float8E5M2:
		return formats[t].widen(uint16(b[0]))
	default:
		return float64(b[0])
	}
}
