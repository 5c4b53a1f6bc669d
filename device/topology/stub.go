//go:build !linux || !cgo

package topology

import (
	"fmt"

	"github.com/segalloc/segalloc/device"
)

func processes(device.Info) ([]device.Process, error) {
	return nil, fmt.Errorf("%w: it needs a build for Linux with cgo", ErrNoNVML)
}
