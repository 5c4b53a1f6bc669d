package snapfile

import (
	"io"

	"github.com/segalloc/segalloc/internal/format/schema"
	"github.com/segalloc/segalloc/snapshot"
)

// Version is the version of the keys that this package adds to PyTorch's.
// It reads files of this version and of earlier ones.
const Version = schema.Version

// Format is how a snapshot is written: a struct with the bool fields JSON and Gzip. The zero Format is a plain pickle.
type Format = schema.Format

// FormatOf returns the format that a file's name asks for: JSON for ".json", gzip for
// ".gz", both for ".json.gz", in any letter case, and otherwise a plain pickle.
func FormatOf(path string) Format { return schema.FormatOf(path) }

// Write writes snap to w as it goes, in PyTorch's schema. Equal snapshots give equal bytes.
//
// It refuses, with device.ErrInvalid, a snapshot that could not be read back, such as one
// with a negative size. Bytes of a string that are not UTF-8 are written as U+FFFD.
func Write(w io.Writer, snap *snapshot.Snapshot, f Format) error {
	return schema.Write(w, snap, f)
}

// WriteFile writes snap to path, in the format of [FormatOf], and makes its directory if need be.
// The file appears whole or not at all. Only its owner can read it, unless it replaces one that others could.
func WriteFile(path string, snap *snapshot.Snapshot) error { return schema.WriteFile(path, snap) }
