// Package ncclenv reads NCCL's environment variables.
package ncclenv

import (
	"os"
	"strconv"
	"strings"
)

// IsOff reports whether a variable is set to the number 0.
func IsOff(name string) bool {
	setting, err := strconv.ParseInt(strings.TrimSpace(os.Getenv(name)), 0, 64)
	return err == nil && setting == 0
}
