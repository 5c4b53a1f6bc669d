// Package unpickle reads the data in a Python pickle, of protocol 2 to 5.
// It has no way to run code: an opcode that names or calls anything is an error.
package unpickle

// Kind is the type of a value.
type Kind uint8

// The kinds. Tuples and sets are lists, and bytes are strings.
const (
	None Kind = iota
	Bool
	Int
	Uint  // an integer from 2^63 up to 2^64
	Other // a float, or an integer outside 64 bits; its value is not kept
	String
	List
	Dict
)

// Value is one Python value. Strings and containers are indices into a [Document],
// so a container that is referred to twice is one container.
type Value struct {
	Kind Kind
	bits uint64
}

// Bits returns a Bool, Int or Uint; a negative Int in two's complement.
func (v Value) Bits() uint64 { return v.bits }

// Document is a decoded pickle.
type Document struct {
	Root Value
	// Opcodes is the number read. No value can have more parts than that, unless it shares some.
	Opcodes int

	strings    []string
	containers [][]Value
}

// Text returns a String's contents, and nothing for any other kind.
func (d *Document) Text(v Value) string {
	if v.Kind != String {
		return ""
	}
	return d.strings[v.bits]
}

// Items returns a List's elements, or a Dict's keys and values in turn, and nothing for any other kind.
func (d *Document) Items(v Value) []Value {
	if v.Kind != List && v.Kind != Dict {
		return nil
	}
	return d.containers[v.bits]
}
