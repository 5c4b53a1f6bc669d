package flight

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"unique"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// Errors that [Read] wraps.
var (
	// ErrNotDump means some other kind of file.
	ErrNotDump = errors.New("not a flight dump")
	// ErrVersion means a format after [Version].
	ErrVersion = errors.New("the dump is from a newer release")
	// ErrDamaged means a dump that is cut short or contradicts itself.
	ErrDamaged = errors.New("the dump is damaged")
	// ErrTooLarge means more than 64 MiB, or more than 262,144 operations or groups.
	ErrTooLarge = errors.New("too large for a flight dump")
)

const (
	maxSize    = 64 * device.MiB
	maxEntries = 1 << 18
	versionKey = `"segalloc_flight"`
)

// Read reads one dump, and checks it. It ignores keys that it does not know.
func Read(r io.Reader) (*Dump, error) {
	if r == nil {
		return nil, fmt.Errorf("flight: %w: no reader", device.ErrInvalid)
	}
	data, err := io.ReadAll(io.LimitReader(r, int64(maxSize)+1))
	if err != nil {
		return nil, err
	}
	if len(data) > int(maxSize) {
		return nil, fmt.Errorf("%w: over %v", ErrTooLarge, maxSize)
	}
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	if err := checkOutline(data); err != nil {
		return nil, err
	}
	d := &Dump{}
	if err = json.Unmarshal(data, d); err == nil {
		err = d.check()
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %s", ErrDamaged, textfmt.Printable(err.Error()))
	}
	for i := range d.Ops { // a job's dumps repeat these millions of times
		op := &d.Ops[i]
		op.Group, op.Kind, op.State = unique.Make(op.Group).Value(), unique.Make(op.Kind).Value(), unique.Make(op.State).Value()
	}
	return d, nil
}

// checkOutline finds the version and the lengths of the lists, without storing them.
func checkOutline(data []byte) error {
	var outline struct {
		Version     int `json:"segalloc_flight"`
		Groups, Ops []struct{}
	}
	err := json.Unmarshal(data, &outline)
	syntax, broken := errors.AsType[*json.SyntaxError](err)
	switch {
	case len(bytes.TrimSpace(data)) == 0:
		return fmt.Errorf("%w: it is empty", ErrNotDump)
	case broken && !bytes.Contains(data, []byte(versionKey)):
		return fmt.Errorf("%w: it is not JSON in UTF-8", ErrNotDump)
	case broken && strings.HasSuffix(syntax.Error(), "after top-level value"):
		return fmt.Errorf("%w: something follows it at byte %d; a file holds one dump", ErrDamaged, syntax.Offset)
	case broken && syntax.Offset >= int64(len(data)):
		return fmt.Errorf("%w: it is cut short after %d bytes", ErrDamaged, len(data))
	case broken:
		return fmt.Errorf("%w: at byte %d: %w", ErrDamaged, syntax.Offset, err)
	case outline.Version <= 0:
		return fmt.Errorf("%w: it has no %s version, which is a whole number such as 1", ErrNotDump, versionKey)
	case outline.Version > Version:
		return fmt.Errorf("%w: its format is %d, and this release reads up to %d; upgrade segalloc", ErrVersion, outline.Version, Version)
	case max(len(outline.Groups), len(outline.Ops)) > maxEntries:
		return fmt.Errorf("%w: over %d operations or groups", ErrTooLarge, maxEntries)
	}
	return nil // decoding the whole reports a value of the wrong type
}
