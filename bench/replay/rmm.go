package replay

import (
	"bufio"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/segalloc/segalloc/device"
)

// headerSearch is how many lines may come before the header.
const headerSearch = 20

// columns says where the fields that matter are. RMM writes
// Thread,Time,Action,Pointer,Size,Stream, but a spreadsheet may have been at it.
type columns struct {
	separator                     rune
	action, pointer, size, stream int
	line                          int // of the header
}

func newCSV(r io.Reader, separator rune) *csv.Reader {
	c := csv.NewReader(r)
	c.Comma, c.FieldsPerRecord, c.ReuseRecord = separator, -1, true
	c.TrimLeadingSpace = separator != '\t'
	return c
}

func normal(field string) string { return strings.ToLower(strings.TrimSpace(field)) }

func findHeader(in *bufio.Reader) (columns, error) {
	for line := 1; line <= headerSearch; line++ {
		text, readErr := in.ReadSlice('\n')
		for _, separator := range ",;\t|" {
			names, _ := newCSV(strings.NewReader(string(text)), separator).Read() // what does not parse is no header
			at := func(name string) int {
				return slices.IndexFunc(names, func(field string) bool { return normal(field) == name })
			}
			if c := (columns{separator, at("action"), at("pointer"), at("size"), at("stream"), line}); min(c.action, c.pointer, c.size, c.stream) >= 0 {
				return c, nil
			}
		}
		if errors.Is(readErr, io.EOF) || errors.Is(readErr, bufio.ErrBufferFull) {
			break
		}
		if readErr != nil {
			return columns{}, readErr
		}
	}
	return columns{}, ErrUnknownFormat
}

// rmmLog is a log being read.
type rmmLog struct {
	columns
	*builder
	failures int
}

func readRMM(raw *bufio.Reader) (*Workload, error) {
	in := bufio.NewReader(newTextReader(raw))
	cols, err := findHeader(in)
	if err != nil {
		return nil, err
	}
	log := rmmLog{columns: cols, builder: newBuilder()}
	rows := newCSV(in, cols.separator)
	rows.Comment = '#'
	for {
		row, err := rows.Read()
		if errors.Is(err, io.EOF) {
			log.noteFailures(log.failures)
			return log.finish()
		}
		if bad, ok := errors.AsType[*csv.ParseError](err); ok {
			return nil, fmt.Errorf("line %d: %w", cols.line+bad.StartLine, bad.Err)
		}
		if err != nil {
			return nil, err
		}
		if err := log.add(row); err != nil {
			line, _ := rows.FieldPos(0)
			return nil, fmt.Errorf("line %d: %w", cols.line+line, err)
		}
	}
}

func (l *rmmLog) add(row []string) error {
	if !slices.ContainsFunc(row, func(field string) bool { return normal(field) != "" }) {
		return nil
	}
	if need := max(l.action, l.pointer, l.size, l.stream) + 1; len(row) < need {
		return fmt.Errorf("only %d of %d fields; the log may be truncated", len(row), need)
	}
	var record func(device.Ptr, device.Size, device.StreamID) error
	switch normal(row[l.action]) {
	case "allocate":
		record = l.alloc
	case "free":
		record = l.free
	case "allocate failure":
		l.failures++
		return nil
	case "action": // the header again, in logs that were joined
		return nil
	default:
		return fmt.Errorf("the action %.40q is not allocate, free or allocate failure", row[l.action])
	}
	pointer, err := parseHex("pointer", row[l.pointer])
	if err != nil {
		return err
	}
	stream, err := parseHex("stream", row[l.stream])
	if err != nil {
		return err
	}
	size, err := strconv.ParseUint(normal(row[l.size]), 10, 63)
	if err != nil {
		return fmt.Errorf("the size %.40q is not a number of bytes in plain digits", row[l.size])
	}
	return record(device.Ptr(pointer), device.Size(size), device.StreamID(stream))
}

func parseHex(what, field string) (uint64, error) {
	digits := normal(field)
	if digits == "(nil)" {
		return 0, nil
	}
	n, err := strconv.ParseUint(strings.TrimPrefix(digits, "0x"), 16, 64)
	if err != nil {
		return 0, fmt.Errorf("the %s %.40q is not hexadecimal", what, field)
	}
	return n, nil
}
