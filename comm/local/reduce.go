package local

import (
	"bytes"
	"unsafe"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/element"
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
	default:
		return reduceNarrow(t, r, ranks)
	}
}

// view reads b as elements. Go aligns a slice on the heap to any power of two, up to 8, that divides its length.
func view[T number](b []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/int(unsafe.Sizeof(T(0))))
}

func reduceAs[T number](r comm.Reduction, ranks [][]byte) []byte {
	out := bytes.Clone(ranks[0])
	total := view[T](out)
	for _, rank := range ranks[1:] {
		for i, x := range view[T](rank) {
			switch r {
			case comm.Sum, comm.Average, comm.ScaledSum:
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

// reduceNarrow works in float64, and rounds once.
func reduceNarrow(t comm.DataType, r comm.Reduction, ranks [][]byte) []byte {
	count := len(ranks[0]) / int(t.Size())
	wide := make([][]byte, len(ranks))
	for rank, data := range ranks {
		wide[rank] = make([]byte, 8*count)
		values := view[float64](wide[rank])
		for i := range values {
			values[i] = element.At(data, t, i)
		}
	}
	out := make([]byte, 0, len(ranks[0]))
	for _, x := range view[float64](reduceAs[float64](r, wide)) {
		out = element.Append(out, t, x)
	}
	return out
}

// scale multiplies every element by factor.
func scale(t comm.DataType, factor float64, data []byte) []byte {
	return reduce(t, comm.Product, [][]byte{data, bytes.Repeat(element.Append(nil, t, factor), len(data)/int(t.Size()))})
}
