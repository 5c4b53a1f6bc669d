package torchdump

import (
	"strings"

	"github.com/segalloc/segalloc/device"
)

type dataType struct {
	name string
	size device.Size
}

// unknownType is for the formats that record no types. Sizes then count elements.
var unknownType = dataType{"elements of an unrecorded type", 1}

// dataTypes gives the names that Python has for those of C++, in lower case.
var dataTypes = map[string]dataType{
	"byte": {"uint8", 1}, "char": {"int8", 1}, "short": {"int16", 2}, "int": {"int32", 4}, "long": {"int64", 8},
	"uint16": {"uint16", 2}, "uint32": {"uint32", 4}, "uint64": {"uint64", 8},
	"half": {"float16", 2}, "bfloat16": {"bfloat16", 2}, "float": {"float32", 4}, "double": {"float64", 8},
	"complexhalf": {"complex32", 4}, "complexfloat": {"complex64", 8}, "complexdouble": {"complex128", 16},
}

// typeNamed gives one byte to the types that are not listed: bool, and the floats of 8 bits or less.
func typeNamed(name string) dataType {
	name = strings.ToLower(name)
	if t, ok := dataTypes[name]; ok {
		return t
	}
	return dataType{name, 1}
}

// tensors sums up the inputs or the outputs of a call. Shapes are left out, as ranks need not agree on them.
type tensors struct {
	total    device.Size
	smallest device.Size // of those that are not empty
	dataType string      // of the first that is not empty
}

func (t *tensors) add(size device.Size, of dataType) {
	t.merge(tensors{size, size, of.name})
}

func (t *tensors) merge(other tensors) {
	switch {
	case t.total == 0 && other.total > 0:
		*t = other
	case other.total > 0:
		t.total += other.total
		t.smallest = min(t.smallest, other.smallest)
	}
}

// share returns the size and the type that all ranks of a call must agree on.
func (e *entry) share() (device.Size, string) {
	switch e.kind {
	case barrier:
		return 0, ""
	case gather, scatter: // the root also has all the shares, and backends differ on which list holds which
		both := e.inputs
		both.merge(e.outputs)
		return both.smallest, both.dataType
	case reduceScatter:
		return e.outputs.total, e.outputs.dataType
	}
	if e.inputs.total == 0 && e.transfer() {
		return e.outputs.total, e.outputs.dataType
	}
	return e.inputs.total, e.inputs.dataType
}
