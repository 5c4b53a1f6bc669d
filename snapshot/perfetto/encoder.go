package perfetto

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// flushAt is how many bytes gather before they are written.
const flushAt = 64 << 10

// encoder writes trace events, one to a line. After a failed write it writes nothing more.
type encoder struct {
	w         io.Writer
	buf       []byte
	err       error
	separator string
	pid       int64
	slices    int64             // how many have been written, which gives each its ID
	quoted    map[string][]byte // since a few names make up most of the file
}

func newEncoder(w io.Writer, origin int64) *encoder {
	buf := fmt.Appendf(nil, `{"displayTimeUnit":"ns","otherData":{"first_unix_us":%d},"traceEvents":[`, origin)
	return &encoder{w: w, buf: buf, separator: "\n", quoted: map[string][]byte{}}
}

// arg is one of an event's arguments. The zero arg is left out.
type arg struct {
	key, text string
	number    int64
	base      int // of number; 0 for text
}

func number[T ~int64](key string, n T) arg { return arg{key: key, number: int64(n), base: 10} }

// hex is a string, as a double would not hold every address.
func hex[T ~uint64 | ~uintptr](key string, n T) arg { return arg{key: key, number: int64(n), base: 16} }

func text(key, value string) arg {
	if value == "" {
		return arg{}
	}
	return arg{key: key, text: value}
}

// beginProcess starts the process that the next events belong to.
func (e *encoder) beginProcess(name string) {
	e.pid++
	e.begin("M", "", "process_name", 0)
	e.end(text("name", name))
}

func (e *encoder) counter(name string, at nanos, bytes device.Size) {
	e.begin("C", "", name, at)
	e.end(number("bytes", bytes))
}

func (e *encoder) instant(category, name string, at nanos, args ...arg) {
	e.begin("i", category, name, at)
	e.buf = append(e.buf, `,"s":"p"`...)
	e.end(args...)
}

// slice writes an asynchronous pair, the only kind of slice that may overlap others without nesting.
func (e *encoder) slice(category, name string, from, until nanos, args ...arg) {
	e.slices++
	half := func(phase string, at nanos, args []arg) {
		e.begin(phase, category, name, at)
		e.buf = append(strconv.AppendInt(append(e.buf, `,"id2":{"local":"0x`...), e.slices, 16), `"}`...)
		e.end(args...)
	}
	half("b", from, args)
	half("e", until, nil)
}

func (e *encoder) begin(phase, category, name string, at nanos) {
	b := append(append(append(e.buf, e.separator...), `{"ph":"`...), phase...)
	if category != "" {
		b = append(append(b, `","cat":"`...), category...)
	}
	b = append(append(b, `","name":`...), e.quote(name)...)
	b = strconv.AppendInt(append(b, `,"pid":`...), e.pid, 10)
	b = strconv.AppendInt(append(b, `,"tid":`...), e.pid, 10)
	b = strconv.AppendInt(append(b, `,"ts":`...), int64(at/microsecond), 10)
	if part := at % microsecond; part > 0 {
		b = append(b, '.', byte('0'+part/100), byte('0'+part/10%10), byte('0'+part%10))
	}
	e.buf, e.separator = b, ",\n"
}

func (e *encoder) end(args ...arg) {
	b, before, after := e.buf, `,"args":{"`, "}"
	for _, a := range args {
		if a.key == "" {
			continue
		}
		b, before, after = append(append(append(b, before...), a.key...), `":`...), `,"`, "}}"
		switch a.base {
		case 10:
			b = strconv.AppendInt(b, a.number, 10)
		case 16:
			b = append(strconv.AppendUint(append(b, `"0x`...), uint64(a.number), 16), '"')
		default:
			b = append(b, e.quote(a.text)...)
		}
	}
	b = append(b, after...)
	if e.buf = b; len(e.buf) >= flushAt {
		e.flush()
	}
}

func (e *encoder) quote(text string) []byte {
	if e.quoted[text] == nil {
		plain, _ := json.Marshal(text) // which cannot fail on a string
		e.quoted[text] = textfmt.AppendPrintableJSON(nil, plain)
	}
	return e.quoted[text]
}

func (e *encoder) flush() {
	if e.err == nil {
		_, e.err = e.w.Write(e.buf)
	}
	e.buf = e.buf[:0]
}

func (e *encoder) close() error {
	e.buf = append(e.buf, "\n]}\n"...)
	e.flush()
	return e.err
}
