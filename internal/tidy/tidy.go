// Package tidy keeps the dumps of groups that tests abort out of the machine's temporary directory.
package tidy

import (
	"log"
	"os"
	"testing"

	"github.com/segalloc/segalloc/comm"
)

// Main is a TestMain. It sends the dumps to a directory that it removes, unless one has been named.
func Main(m *testing.M) {
	if os.Getenv(comm.DumpDirVariable) == "" {
		dir, err := os.MkdirTemp("", "segalloc-test")
		if err != nil || os.Setenv(comm.DumpDirVariable, dir) != nil {
			log.Fatal("making a directory for dumps: ", err)
		}
		defer os.RemoveAll(dir) //nolint:errcheck // the tests are over
	}
	m.Run()
}
