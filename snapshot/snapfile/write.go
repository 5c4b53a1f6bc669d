package snapfile

import (
	"io"

	"github.com/segalloc/segalloc/internal/format/schema"
	"github.com/segalloc/segalloc/snapshot"
)

// Version is the version of the keys that this package adds to PyTorch's.
// It goes up only for a change that an older reader would misread, and not for new keys alone.
// Files of earlier versions stay readable, and a later one is refused with [ErrVersion].
const Version = schema.Version

// Format is how a snapshot is written: a struct with the bool fields JSON and Gzip. The zero Format is a plain pickle.
type Format = schema.Format

// FormatOf returns the format that a file's name asks for: JSON for ".json", gzip for
// ".gz", both for ".json.gz", in any letter case, and otherwise a plain pickle.
func FormatOf(path string) Format { return schema.FormatOf(path) }

// Write writes snap to w as it goes, in PyTorch's schema. Equal snapshots give equal bytes.
//
// It refuses, with device.ErrInvalid, a snapshot that is not sound, such as one
// with a negative size. Bytes of a string that are not UTF-8 are written as U+FFFD.
func Write(w io.Writer, snap *snapshot.Snapshot, f Format) error {
	return schema.Write(w, snap, f)
}

// WriteFile writes snap to path, in the format of [FormatOf], and makes its directory if need be.
// The file appears whole or not at all, and only its owner can read it. A file that is there keeps its permissions,
// a symbolic link is followed, and a pipe or a device such as /dev/stdout is written to directly.
//
// On Linux's local file systems, the file has no name until it is complete, so a writer that is killed leaves nothing.
// Elsewhere, as on NFS or macOS, it leaves a .segalloc-*.tmp, which the next write to that directory from the same machine
// removes. One from another machine, or from before a reboot, stays, since nothing shows that its writer has ended.
func WriteFile(path string, snap *snapshot.Snapshot) error { return schema.WriteFile(path, snap) }
