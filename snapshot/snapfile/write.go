package snapfile

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/atomicfile"
	"github.com/segalloc/segalloc/internal/format/input"
	"github.com/segalloc/segalloc/internal/format/jsontext"
	"github.com/segalloc/segalloc/internal/format/pickle"
	"github.com/segalloc/segalloc/snapshot"
)

// Version is the version of the keys that this package adds to PyTorch's.
// It reads files of this version and of earlier ones.
const Version = 1

// Format is how a snapshot is written. The zero Format is a plain pickle.
type Format struct{ JSON, Gzip bool }

// FormatOf returns the format that a file's name asks for: JSON for ".json", gzip for
// ".gz", both for ".json.gz", in any letter case, and otherwise a plain pickle.
func FormatOf(path string) Format {
	name, gzipped := strings.CutSuffix(strings.ToLower(path), ".gz")
	return Format{JSON: strings.HasSuffix(name, ".json"), Gzip: gzipped}
}

// Write writes snap to w as it goes, in PyTorch's schema. Equal snapshots give equal bytes.
//
// It refuses, with [device.ErrInvalid], a snapshot that could not be read back, such as one
// with a negative size. Bytes of a string that are not UTF-8 are written as U+FFFD.
func Write(w io.Writer, snap *snapshot.Snapshot, f Format) error {
	if w == nil || snap == nil {
		return fmt.Errorf("%w: no snapshot to write, or no writer", device.ErrInvalid)
	}
	if err := check(snap); err != nil {
		return invalid(err)
	}
	out, finish := newWriter(), func() error { return nil }
	if f.Gzip {
		packer := input.NewPacker(w)
		w, out.cost, finish = packer, packer.Cost, packer.Close
	}
	if f.JSON {
		out.enc = jsontext.NewEncoder(w)
	} else {
		out.enc = pickle.NewEncoder(w)
	}
	if out.snapshot(snap); out.err != nil {
		return invalid(out.err)
	}
	return cmp.Or(out.enc.Close(), finish())
}

func invalid(err error) error {
	return fmt.Errorf("%w: the snapshot cannot be written: %w", device.ErrInvalid, err)
}

// WriteFile writes snap to path, in the format of [FormatOf], and makes its directory if need be.
// The file appears whole or not at all. Only its owner can read it, unless it replaces one that others could.
func WriteFile(path string, snap *snapshot.Snapshot) error {
	if path == "" || snap == nil {
		return fmt.Errorf("%w: no snapshot to write, or no path", device.ErrInvalid)
	}
	return atomicfile.Write(path, func(w io.Writer) error { return Write(w, snap, FormatOf(path)) })
}
