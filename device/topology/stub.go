//go:build !linux || !cgo

package topology

import (
	"fmt"

	"github.com/segalloc/segalloc/device"
)

var errThisBuild = fmt.Errorf("%w: it needs a build for Linux with cgo", ErrNoNVML)

func processes(device.Info) ([]device.Process, error) { return nil, errThisBuild }

func fabric(device.Info) (device.Fabric, error) { return device.Fabric{}, errThisBuild }
