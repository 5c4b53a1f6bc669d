package local

import (
	"bytes"
	"math"
	"unsafe"

	"github.com/segalloc/segalloc/comm"
)

type number interface {
	int8 | uint8 | int32 | uint32 | int64 | uint64 | float32 | float64
}

// reduce combines the ranks' elements, in rank order, so that every rank gets the same bits.
func reduce(t comm.DataType, r comm.Reduction, ranks [][]byte) []byte {
	switch t {
	case comm.Int8:
		return reduceAs[int8](r, ranks)
	case comm.Uint8:
		return reduceAs[uint8](r, ranks)
	case comm.Int32:
		return reduceAs[int32](r, ranks)
	case comm.Uint32:
		return reduceAs[uint32](r, ranks)
	case comm.Int64:
		return reduceAs[int64](r, ranks)
	case comm.Uint64:
		return reduceAs[uint64](r, ranks)
	case comm.Float32:
		return reduceAs[float32](r, ranks)
	case comm.Float64:
		return reduceAs[float64](r, ranks)
	case comm.Float16:
		return float16.reduce(r, ranks)
	default:
		return bfloat16.reduce(r, ranks)
	}
}

// view reads b as elements. Go aligns a slice on the heap to any power of two, up to 8, that divides its length.
func view[T number | uint16](b []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/int(unsafe.Sizeof(T(0))))
}

func reduceAs[T number](r comm.Reduction, ranks [][]byte) []byte {
	out := bytes.Clone(ranks[0])
	total := view[T](out)
	for _, rank := range ranks[1:] {
		for i, x := range view[T](rank) {
			switch r {
			case comm.Sum, comm.Average:
				total[i] += x
			case comm.Product:
				total[i] *= x
			case comm.Max:
				total[i] = max(total[i], x)
			case comm.Min:
				total[i] = min(total[i], x)
			}
		}
	}
	if r == comm.Average {
		for i, x := range total {
			total[i] = divide(x, len(ranks))
		}
	}
	return out
}

func divide[T number](x T, n int) T {
	if int(T(n)) != n { // more ranks than a byte can count
		return T(int(x) / n)
	}
	return x / T(n)
}

// halfFormat is a 16-bit floating-point format, by the bits in its fraction.
type halfFormat int

const (
	float16  halfFormat = 10
	bfloat16 halfFormat = 7
)

func (f halfFormat) reduce(r comm.Reduction, ranks [][]byte) []byte {
	wide := make([][]byte, len(ranks))
	for rank, data := range ranks {
		wide[rank] = make([]byte, 4*len(data))
		values := view[float64](wide[rank])
		for i, bits := range view[uint16](data) {
			values[i] = f.widen(bits)
		}
	}
	out := make([]byte, len(ranks[0]))
	halves := view[uint16](out)
	for i, x := range view[float64](reduceAs[float64](r, wide)) {
		halves[i] = f.narrow(x)
	}
	return out
}

const signBit = 1 << 15

// infinity is the bits of +Inf; minExponent is the power of two of the least normal number.
func (f halfFormat) limits() (infinity uint16, minExponent int) {
	return (signBit - 1) >> f << f, 2 - 1<<(14-f)
}

func (f halfFormat) widen(bits uint16) float64 {
	infinity, minExponent := f.limits()
	magnitude := bits &^ signBit
	var x float64
	switch {
	case magnitude > infinity:
		return math.NaN()
	case magnitude == infinity:
		x = math.Inf(1)
	default:
		steps := max(int(magnitude>>f)-1, 0) // doublings above the least normal number
		x = math.Ldexp(float64(int(magnitude)-steps<<f), minExponent+steps-int(f))
	}
	if bits&signBit != 0 {
		return -x
	}
	return x
}

// narrow rounds to nearest, ties to even.
func (f halfFormat) narrow(x float64) uint16 {
	infinity, minExponent := f.limits()
	sign := uint16(math.Float64bits(x)>>48) & signBit
	switch {
	case math.IsNaN(x):
		return signBit - 1
	case math.IsInf(x, 0):
		return sign | infinity
	}
	steps := max(math.Ilogb(x), minExponent) - minExponent
	units := int(math.RoundToEven(math.Ldexp(math.Abs(x), int(f)-minExponent-steps)))
	return sign | uint16(min(steps<<f+units, int(infinity)))
}
