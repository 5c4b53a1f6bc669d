//go:build !linux

package host

import (
	"errors"
	"fmt"
	"os"
)

func memoryFile(int64) (*os.File, error) {
	return nil, fmt.Errorf("%w: Config.Shareable needs Linux", errors.ErrUnsupported)
}
