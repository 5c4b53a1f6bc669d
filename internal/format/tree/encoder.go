package tree

import "strconv"

// Encoder writes one value, in pieces. It keeps the first error for Close.
type Encoder interface {
	Null()
	Bool(bool)
	Int(int64)
	Uint(uint64)
	Number(text string) // The text is spelled as in JSON.
	String(string)
	Pair(a, b uint64) // It writes a tuple, if the format has tuples.

	// Begin opens a List or a Dict, and End closes it. Key comes before each value of a Dict.
	Begin(Kind)
	Key(string)
	End()

	// Keep calls write, which must write one value, and returns a number for Again to write it by.
	Keep(write func()) int
	Again(int)

	// Err returns the first error so far. Close ends the output and flushes it.
	Err() error
	Close() error
}

// Scalar writes v, which must not be a container.
func (d *Doc) Scalar(e Encoder, v Value) {
	bits, _ := d.Bits(v)
	switch v.Kind() {
	case Bool:
		e.Bool(v == True)
	case Int:
		e.Int(int64(bits))
	case Uint:
		e.Uint(bits)
	case Number:
		e.Number(d.Text(v))
	case String:
		e.String(d.Text(v))
	default:
		e.Null()
	}
}

// KeyText returns a key as Python's json module would write it, and false if it is a container.
func (d *Doc) KeyText(v Value) (string, bool) {
	bits, _ := d.Bits(v)
	switch v.Kind() {
	case Null:
		return "null", true
	case Bool:
		return strconv.FormatBool(v == True), true
	case Int:
		return strconv.FormatInt(int64(bits), 10), true
	case Uint:
		return strconv.FormatUint(bits, 10), true
	default:
		return d.Text(v), v.Kind() < List
	}
}
