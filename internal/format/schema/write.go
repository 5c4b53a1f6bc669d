package schema

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"fmt"
	"io"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/atomicfile"
	"github.com/segalloc/segalloc/internal/format/pickle"
	"github.com/segalloc/segalloc/internal/format/pyjson"
	"github.com/segalloc/segalloc/snapshot"
)

// Version is the version of the keys that are added to PyTorch's.
const Version = 1

// Format is how a snapshot is written. The zero Format is a plain pickle.
type Format struct{ JSON, Gzip bool }

// FormatOf returns the format that a file's name asks for.
func FormatOf(path string) Format {
	name, gzipped := strings.CutSuffix(strings.ToLower(path), ".gz")
	return Format{JSON: strings.HasSuffix(name, ".json"), Gzip: gzipped}
}

// IsOwn reports whether a file begins as those of [Write] do, with our header as its first key.
func IsOwn(head []byte) bool {
	const firstKeyEnd = 24 // In a pickle, the key follows the protocol and the length of a frame.
	return bytes.Contains(head[:min(len(head), firstKeyEnd)], []byte(keyHeader.String()))
}

// Write writes snap to w, unless [Check] refuses it.
func Write(w io.Writer, snap *snapshot.Snapshot, f Format) error {
	if w == nil || snap == nil {
		return fmt.Errorf("%w: no snapshot to write, or no writer", device.ErrInvalid)
	}
	if err := Check(snap); err != nil {
		return invalid(err)
	}
	out, finish := newWriter(), func() error { return nil }
	if f.Gzip {
		packed := gzip.NewWriter(w)
		w, finish = packed, packed.Close
	}
	if f.JSON {
		out.enc = pyjson.NewEncoder(w)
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

// WriteFile writes snap to path, whole or not at all, in the format of [FormatOf].
func WriteFile(path string, snap *snapshot.Snapshot) error {
	if path == "" || snap == nil {
		return fmt.Errorf("%w: no snapshot to write, or no path", device.ErrInvalid)
	}
	return atomicfile.Write(path, func(w io.Writer) error { return Write(w, snap, FormatOf(path)) })
}
