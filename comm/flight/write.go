package flight

import (
	"encoding/json"
	"fmt"
	"io"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/atomicfile"
)

// Write writes the dump as one line of JSON. A Version of 0 is written as [Version].
func (d *Dump) Write(w io.Writer) error {
	if w == nil {
		return fmt.Errorf("flight: %w: no writer", device.ErrInvalid)
	}
	stamped := *d
	if stamped.Version == 0 {
		stamped.Version = Version
	}
	out := json.NewEncoder(w)
	out.SetEscapeHTML(false)
	if err := out.Encode(stamped); err != nil {
		return fmt.Errorf("flight: writing a dump: %w", err)
	}
	return nil
}

// WriteFile writes a file that only its owner can read, and makes its directory if
// need be. The file appears whole or not at all, and replaces any that is there.
func (d *Dump) WriteFile(path string) error {
	if path == "" {
		return fmt.Errorf("flight: %w: no path", device.ErrInvalid)
	}
	if err := atomicfile.Replace(path, d.Write); err != nil {
		return fmt.Errorf("flight: writing %s: %w", path, err)
	}
	return nil
}
