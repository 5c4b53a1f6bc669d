//go:build !linux

package host

import "errors"

// mirrorAt needs mremap, so the device is not a [device.Aliaser] here.
func (*region) mirrorAt(*region) error { return errors.ErrUnsupported }
