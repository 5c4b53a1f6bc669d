package perfetto

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// event is an element of the format's traceEvents.
type event struct {
	Phase    string  `json:"ph"`
	Category string  `json:"cat,omitempty"`
	Name     string  `json:"name"`
	Process  int     `json:"pid"`
	Thread   int     `json:"tid"`
	Micros   float64 `json:"ts"`
	Scope    string  `json:"s,omitempty"`
	ID       sliceID `json:"id2,omitzero"`
	Args     args    `json:"args,omitzero"`
}

// sliceID joins the two events of a slice.
type sliceID struct {
	Local string `json:"local"`
}

// args is what Perfetto lists for a selected event. The sizes are pointers so that a size of 0 is written.
type args struct {
	Name       string       `json:"name,omitempty"`
	Bytes      *device.Size `json:"bytes,omitempty"`
	DeviceFree *device.Size `json:"device_free_bytes,omitempty"`
	Address    string       `json:"address,omitempty"`
	Stream     string       `json:"stream,omitempty"`
	Label      string       `json:"label,omitempty"`
	Site       string       `json:"site,omitempty"`
	Registered string       `json:"registered,omitempty"`
	Pending    nanos        `json:"pending_ns,omitempty"`
}

// hex returns a number as a string, since the double that a reader would make of it cannot hold every address.
func hex[T ~uint64 | ~uintptr](n T) string { return fmt.Sprintf("%#x", uint64(n)) }

// encoder writes events as they come, one to a line. After an error it writes nothing more.
type encoder struct {
	w         *bufio.Writer
	err       error
	separator string
	processes int    // The events belong to the last process that was begun.
	slices    uint64 // This counts the slices, and so gives each its ID.
}

func newEncoder(w io.Writer, origin int64) *encoder {
	e := &encoder{w: bufio.NewWriterSize(w, 64<<10), separator: "\n"}
	_, e.err = fmt.Fprintf(e.w, `{"displayTimeUnit":"ns","otherData":{"first_unix_us":%d},"traceEvents":[`, origin)
	return e
}

// beginProcess starts the process that the next events belong to.
func (e *encoder) beginProcess(name string) {
	e.processes++
	e.write(0, event{Phase: "M", Name: "process_name", Args: args{Name: name}})
}

func (e *encoder) counter(name string, at nanos, bytes *device.Size) {
	e.write(at, event{Phase: "C", Name: name, Args: args{Bytes: bytes}})
}

func (e *encoder) instant(category, name string, at nanos, a args) {
	e.write(at, event{Phase: "i", Category: category, Name: name, Scope: "p", Args: a})
}

// slice writes an asynchronous pair, the only kind of slice that may overlap others without nesting.
func (e *encoder) slice(category, name string, from, until nanos, a args) {
	e.slices++
	id := sliceID{hex(e.slices)}
	e.write(from, event{Phase: "b", Category: category, Name: name, ID: id, Args: a})
	e.write(until, event{Phase: "e", Category: category, Name: name, ID: id})
}

func (e *encoder) write(at nanos, ev event) {
	if e.err != nil {
		return
	}
	ev.Process, ev.Thread = e.processes, e.processes
	ev.Micros = float64(at) / float64(microsecond)
	text, err := json.Marshal(&ev)
	if err != nil {
		e.err = err
		return
	}
	line := append(e.w.AvailableBuffer(), e.separator...)
	_, e.err = e.w.Write(textfmt.AppendPrintableJSON(line, text))
	e.separator = ",\n"
}

func (e *encoder) close() error {
	if e.err != nil {
		return e.err
	}
	if _, err := e.w.WriteString("\n]}\n"); err != nil {
		return err
	}
	return e.w.Flush()
}
