// Package vizpage finds the snapshot in a page that torch.cuda._memory_viz made.
//
// From PyTorch 2.1 on, such a page has a script that sets local_files to a list of one pickle in base64.
// A browser that saves the page keeps that script as it is, and adds to what is around it.
package vizpage

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"regexp"

	"github.com/segalloc/segalloc/internal/format/input"
)

// The script must begin within headBytes of the start of the page, and its pickle within listBytes of that.
const (
	headBytes = 4 << 20
	listBytes = 4 << 10
)

var pickleStart = regexp.MustCompile(`\bbase64["']?\s*:\s*["']`)

// Find returns a window on the pickle in the page that in holds. If there is none, it returns nil and consumes nothing.
func Find(in *input.Window) *input.Window {
	in.Fill(headBytes + listBytes)
	head := in.Rest()[:min(len(in.Rest()), headBytes)]
	list := bytes.Index(head, []byte("const local_files"))
	if list < 0 {
		return nil
	}
	script := in.Rest()[list:]
	start := pickleStart.FindIndex(script[:min(len(script), listBytes)])
	if start == nil {
		return nil
	}
	in.Pos += list + start[1]
	text := &literal{in: in, quote: script[start[1]-1]}
	return input.New(&decoded{text: text, bytes: base64.NewDecoder(base64.StdEncoding, text)})
}

// literal reads the rest of a JavaScript string.
type literal struct {
	in    *input.Window
	quote byte
	err   error
}

func (l *literal) Read(p []byte) (int, error) {
	if l.err != nil {
		return 0, l.err
	}
	if !l.in.Fill(1) {
		l.err = cmp.Or(l.in.Err(), input.Truncated("the page", l.in.Offset()))
		return 0, l.err
	}
	rest := l.in.Rest()
	text, _, ended := bytes.Cut(rest[:min(len(rest), len(p))], []byte{l.quote})
	n := copy(p, text)
	l.in.Pos += n
	if ended {
		l.err = l.finish()
	}
	return n, nil
}

// finish reads the rest of the page, so that gzip verifies its checksum. It returns io.EOF if all is well.
func (l *literal) finish() error {
	l.in.Fill(listBytes)
	tail := l.in.Rest()[:min(len(l.in.Rest()), listBytes)]
	tail, _, _ = bytes.Cut(tail, []byte("</script"))
	if pickleStart.Match(tail) {
		return errors.New("the page holds several snapshots; save each in a file of its own")
	}
	_, err := io.Copy(io.Discard, l.in)
	return cmp.Or(err, io.EOF)
}

// decoded gives base64's errors the form of this module's.
type decoded struct {
	text  *literal
	bytes io.Reader
}

func (d *decoded) Read(p []byte) (int, error) {
	n, err := d.bytes.Read(p)
	if _, corrupt := errors.AsType[base64.CorruptInputError](err); corrupt || errors.Is(err, io.ErrUnexpectedEOF) {
		err = fmt.Errorf("the page is %w before byte %d: its snapshot is not in base64", input.ErrDamaged, d.text.in.Offset())
	}
	return n, err
}
