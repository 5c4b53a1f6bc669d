// Package ncclenv reads NCCL's settings as NCCL does: from the environment, or else from its configuration files.
package ncclenv

import (
	"cmp"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

const systemFile = "/etc/nccl.conf"

// Get returns a setting, which is empty if there is none.
func Get(name string) string {
	if value, set := os.LookupEnv(name); set {
		return value
	}
	userFile := cmp.Or(os.Getenv("NCCL_CONF_FILE"), filepath.Join(os.Getenv("HOME"), ".nccl.conf"))
	for _, path := range []string{userFile, systemFile} {
		text, _ := os.ReadFile(path) // NCCL skips a file that it cannot read.
		for line := range strings.Lines(string(text)) {
			if value, found := strings.CutPrefix(line, name+"="); found {
				return strings.TrimRight(value, "\r\n")
			}
		}
	}
	return ""
}

// Is reports whether a setting is the given number.
func Is(name string, number int64) bool {
	setting, err := strconv.ParseInt(strings.TrimSpace(Get(name)), 0, 64)
	return err == nil && setting == number
}

// SetDefault sets a variable unless the user has given it a value, and reports whether it did.
func SetDefault(name, value string) (bool, error) {
	if Get(name) != "" {
		return false, nil
	}
	return true, os.Setenv(name, value)
}
