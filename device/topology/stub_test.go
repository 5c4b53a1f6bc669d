//go:build !linux || !cgo

package topology_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/topology"
)

func TestThisBuildHasNoNVML(t *testing.T) {
	_, err := topology.Processes(device.Info{UUID: [16]byte{1}})
	assert.ErrorIs(t, err, topology.ErrNoNVML)
	f, err := topology.Fabric(device.Info{UUID: [16]byte{1}})
	assert.ErrorIs(t, err, topology.ErrNoNVML)
	assert.Zero(t, f)
}
