// Package input gives decoders the bytes of a file, unpacked if it is gzipped.
package input

import (
	"errors"
	"io"
)

const windowSize = 256 << 10

// Window is a stretch of a stream that a decoder scans in place.
type Window struct {
	// Data[Pos:] has been read and not yet consumed.
	Data []byte
	Pos  int

	r      io.Reader
	offset int64 // This is the position of Data[0] in the stream.
	err    error
}

// New returns a window on r.
func New(r io.Reader) *Window { return &Window{r: r} }

// Of returns a window on a stream that is all in memory.
func Of(data []byte) *Window { return &Window{Data: data, err: io.EOF} }

// Fill reads until n bytes are unconsumed, and reports whether the stream had that many.
// It may move them. It takes memory only as bytes arrive, so a false n costs nothing.
func (w *Window) Fill(n int) bool {
	for len(w.Data)-w.Pos < n && w.err == nil {
		if len(w.Data) == cap(w.Data) {
			w.makeRoom()
		}
		var got int
		got, w.err = io.ReadAtLeast(w.r, w.Data[len(w.Data):cap(w.Data)], 1)
		w.Data = w.Data[:len(w.Data)+got]
	}
	return len(w.Data)-w.Pos >= n
}

func (w *Window) makeRoom() {
	rest := w.Rest()
	if size := cap(w.Data); size < windowSize || len(rest) > size/2 {
		w.Data = make([]byte, 0, max(2*size, 4<<10))
	}
	w.offset += int64(w.Pos)
	w.Data, w.Pos = append(w.Data[:0], rest...), 0
}

// Rest returns the unconsumed bytes. They are valid until the next Fill.
func (w *Window) Rest() []byte { return w.Data[w.Pos:] }

// Offset returns how many bytes have been consumed.
func (w *Window) Offset() int64 { return w.offset + int64(w.Pos) }

// Err returns what stopped the stream, unless that was its end.
func (w *Window) Err() error {
	if errors.Is(w.err, io.EOF) {
		return nil
	}
	return w.err
}

// Read consumes bytes by copying them.
func (w *Window) Read(p []byte) (int, error) {
	if !w.Fill(1) {
		return 0, w.err
	}
	n := copy(p, w.Rest())
	w.Pos += n
	return n, nil
}
