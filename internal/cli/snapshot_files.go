package cli

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

// readSnapshot reads the file at path, or standard input for "-". Its errors name the file.
func readSnapshot(cmd *cobra.Command, path string) (snap *snapshot.Snapshot, err error) {
	name, in := "standard input", cmd.InOrStdin()
	if path != "-" {
		f, openErr := os.Open(path)
		if openErr != nil {
			return nil, openErr
		}
		defer func() { err = errors.Join(err, f.Close()) }()
		name, in = path, f
	}
	if snap, err = snapfile.Read(in); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return snap, nil
}
