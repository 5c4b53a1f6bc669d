package rmmlog

import (
	"bytes"
	"encoding/csv"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/internal/format/budget"
	"github.com/segalloc/segalloc/internal/format/input"
)

// The header must be within so many lines, and bytes, of the start.
const (
	headerLines = 20
	headerBytes = 64 << 10
)

// Header says where the fields that matter are. RMM writes
// Thread,Time,Action,Pointer,Size,Stream, but a spreadsheet may have been at it.
type Header struct {
	separator                           rune
	action, pointer, size, stream, time int // These are the columns' indexes. That of time is -1 if there is none.
	width                               int
	line, length                        int  // These count the lines and the bytes up to the header's end.
	afterCR                             bool // The header ends with a carriage return.
}

func newCSV(r io.Reader, separator rune) *csv.Reader {
	c := csv.NewReader(r)
	c.Comma, c.FieldsPerRecord, c.ReuseRecord = separator, -1, true
	c.TrimLeadingSpace = separator != '\t'
	return c
}

func normal(field string) string { return strings.ToLower(strings.TrimSpace(field)) }

// FindHeader returns the header of the log in in, and consumes nothing. If there is
// none, it returns nil, and the columns that a line lacked if it had most of them.
func FindHeader(in *input.Window) (h *Header, lacking []string) {
	in.Fill(headerBytes)
	head := in.Rest()[:min(len(in.Rest()), headerBytes)]
	for line, start := 1, 0; line <= headerLines && start < len(head); line++ {
		end := len(head)
		if i := bytes.IndexAny(head[start:], "\r\n"); i >= 0 {
			end = start + i + 1
		}
		for _, separator := range ",;\t|" {
			h, missing := parseHeader(bytes.TrimRight(head[start:end], "\r\n"), separator)
			if len(missing) == 0 {
				h.line, h.length, h.afterCR = line, end, head[end-1] == '\r'
				return h, nil
			}
			if len(missing) <= 2 && lacking == nil {
				lacking = missing
			}
		}
		if start = end; bytes.HasPrefix(head[end-1:], []byte("\r\n")) {
			start++
		}
	}
	return nil, lacking
}

func parseHeader(text []byte, separator rune) (h *Header, missing []string) {
	names, _ := newCSV(bytes.NewReader(text), separator).Read() // what does not parse is no header
	at := func(name string) int {
		i := slices.IndexFunc(names, func(field string) bool { return strings.EqualFold(strings.TrimSpace(field), name) })
		if i < 0 && name != "Time" {
			missing = append(missing, name)
		}
		return i
	}
	h = &Header{
		separator: separator, width: len(names),
		action: at("Action"), pointer: at("Pointer"), size: at("Size"), stream: at("Stream"), time: at("Time"),
	}
	return h, missing
}

// maxRow is the most text from the end of one row to the end of the next.
const maxRow = 1 << 20

var errLongRow = fmt.Errorf("%w: no row ends within %d MiB; a quote may be left open", budget.ErrLimit, maxRow>>20)

// lines ends every line with a line feed alone, and stops a row from going on for ever.
type lines struct {
	in       *input.Window
	afterCR  bool
	sinceRow int
	passed   int64 // So many bytes have been handed on.
	last     byte  // This is the last byte that was handed on.
	err      error // This is the error that stopped the reading, unless that was the end of the file.
}

func (l *lines) Read(p []byte) (int, error) {
	if l.sinceRow > maxRow {
		l.err = errLongRow
		return 0, l.err
	}
	n, err := l.in.Read(p)
	if l.sinceRow += n; err != nil {
		l.err = l.in.Err()
	}
	out := p[:0]
	for _, c := range p[:n] {
		skip := l.afterCR && c == '\n'
		if l.afterCR = c == '\r'; l.afterCR {
			c = '\n'
		}
		if !skip {
			out = append(out, c)
		}
	}
	if len(out) > 0 {
		l.passed += int64(len(out))
		l.last = out[len(out)-1]
	}
	return len(out), err
}

// endsAt reports whether the text ends after so many of the bytes that l has handed on.
func (l *lines) endsAt(offset int64) bool {
	return offset == l.passed && !l.in.Fill(1) && l.in.Err() == nil
}
