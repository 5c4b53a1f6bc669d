package comm

import (
	"fmt"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// DataType is the type of a buffer's elements.
type DataType uint8

// The data types, numbered as in NCCL.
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
)

// Size returns the bytes in one element, or 0 if t is not a data type.
func (t DataType) Size() device.Size {
	switch t {
	case Int8, Uint8:
		return 1
	case Float16, BFloat16:
		return 2
	case Int32, Uint32, Float32:
		return 4
	case Int64, Uint64, Float64:
		return 8
	default:
		return 0
	}
}

// Reduction is a way to combine the ranks' elements.
type Reduction uint8

// The reductions, numbered as in NCCL.
const (
	Sum Reduction = iota
	Product
	Max
	Min
	Average
)

// Kind is a collective.
type Kind string

// The collectives.
const (
	AllGather Kind = "all-gather"
	AllReduce Kind = "all-reduce"
)

// Buffer is memory that an operation uses, and the segment that it is in.
type Buffer struct {
	Ptr     device.Ptr
	Size    device.Size
	Segment alloc.Segment
	// Registered is false if the segment is in a pool that the communicator does not take.
	Registered bool
}

// Op is an operation as an engine gets it: checked, and not empty.
type Op struct {
	Kind       Kind
	Send, Recv Buffer
	Type       DataType
	Reduction  Reduction
	Stream     device.Stream
	// Captured says that the stream records the operation in a graph. An engine
	// that cannot do that returns [errors.ErrUnsupported], having done nothing.
	Captured bool
}

// check returns an error unless op is well formed for one rank of size.
func (op *Op) check(rank, size int) error {
	invalid := func(format string, args ...any) error {
		return fmt.Errorf("%w: %s", alloc.ErrInvalid, fmt.Sprintf(format, args...))
	}
	send, recv, unit := op.Send, op.Recv, op.Type.Size()
	wanted, inPlace := send.Size, recv.Ptr
	if op.Kind == AllGather {
		wanted, inPlace = send.Size*device.Size(size), recv.Ptr.Add(send.Size*device.Size(rank))
	}
	switch {
	case unit == 0:
		return invalid("unknown data type %d", op.Type)
	case op.Reduction > Average:
		return invalid("unknown reduction %d", op.Reduction)
	case recv.Size != wanted:
		return invalid("sending %d bytes among %d ranks needs %d to receive into, not %d", send.Size, size, wanted, recv.Size)
	case send.Size%unit != 0 || device.Size(send.Ptr|recv.Ptr)%unit != 0:
		return invalid("sizes and addresses must be multiples of the %d-byte element", unit)
	case send.Ptr != inPlace && send.Ptr < recv.Ptr.Add(recv.Size) && recv.Ptr < send.Ptr.Add(send.Size):
		return invalid("the buffers overlap; in place, rank %d must send from %v", rank, inPlace)
	}
	return nil
}
