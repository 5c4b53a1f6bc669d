package comm

import (
	"fmt"

	"github.com/segalloc/segalloc/device"
)

// DataType is the type of a buffer's elements.
type DataType uint8

// The data types. All but Bool are numbered as in NCCL.
const (
	Int8 DataType = iota
	Uint8
	Int32
	Uint32
	Int64
	Uint64
	Float16
	Float32
	Float64
	BFloat16
	Float8E4M3 // to reduce the two 8-bit floats, NCCL needs compute capability 9.0
	Float8E5M2

	// Bool is a byte that is 0 or 1. Sum and Max are OR; Product and Min are AND.
	Bool DataType = 255
)

var dataTypes = [...]struct {
	name string
	size device.Size
}{
	Int8: {"int8", 1}, Uint8: {"uint8", 1}, Int32: {"int32", 4}, Uint32: {"uint32", 4}, Int64: {"int64", 8}, Uint64: {"uint64", 8},
	Float16: {"float16", 2}, Float32: {"float32", 4}, Float64: {"float64", 8}, BFloat16: {"bfloat16", 2},
	Float8E4M3: {"float8e4m3", 1}, Float8E5M2: {"float8e5m2", 1}, Bool: {"bool", 1},
}

// Size returns the bytes in one element, or 0 if t is not a data type.
func (t DataType) Size() device.Size { return dataTypes[t].size }

func (t DataType) String() string {
	if t.Size() == 0 {
		return fmt.Sprintf("data type %d", uint8(t))
	}
	return dataTypes[t].name
}

// IsFloat reports whether t is a floating-point type.
func (t DataType) IsFloat() bool { return t >= Float16 && t <= Float8E5M2 }

// Reduction is a way to combine the ranks' elements.
type Reduction uint8

// The reductions. All but ScaledSum are numbered as in NCCL.
const (
	Sum Reduction = iota
	Product
	Max
	Min
	// Average divides the sum by the number of ranks. Integers round towards zero.
	Average
	// ScaledSum multiplies each rank's elements by its own [Op.Scale] first. It is NCCL's PreMulSum.
	ScaledSum
)

func (r Reduction) String() string {
	if r > ScaledSum {
		return fmt.Sprintf("reduction %d", uint8(r))
	}
	return [...]string{"sum", "product", "max", "min", "average", "scaled sum"}[r]
}

// Kind is a kind of operation.
type Kind uint8

// The kinds. The method of [Comm] with the same name says what each does.
const (
	AllReduce Kind = iota + 1
	AllGather
	ReduceScatter
	Broadcast
	Reduce
	Gather
	Scatter
	AllToAll
	Permute
	Barrier
	Send
	Recv
)

func (k Kind) String() string {
	if k < AllReduce || k > Recv {
		return fmt.Sprintf("kind %d", uint8(k))
	}
	return [...]string{
		"all-reduce", "all-gather", "reduce-scatter", "broadcast", "reduce", "gather", "scatter", "all-to-all",
		"permute", "barrier", "send", "recv",
	}[k-AllReduce]
}

func (k Kind) reduces() bool { return k == AllReduce || k == ReduceScatter || k == Reduce }

func (k Kind) hasPeer() bool {
	return k == Broadcast || k == Reduce || k == Gather || k == Scatter || k == Send || k == Recv
}
