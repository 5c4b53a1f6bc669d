package host_test

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
)

const page = 2 * device.MiB

var _ device.SpanImporter = (*host.Device)(nil)

func TestWorkThatMeetsAGapFailsTheStream(t *testing.T) {
	d := open(t)
	s := d.DefaultStream()
	p, err := d.Reserve(3 * page)
	require.NoError(t, err)
	for i := range device.Size(3) {
		require.NoError(t, d.MapAt(p.Add(i*page), page))
	}
	b, err := d.Bytes(p, 3*page)
	require.NoError(t, err)
	assert.Len(t, b, int(3*page))

	release := hold(t, s)
	require.NoError(t, s.Fill(p, 1, 3*page))
	require.NoError(t, d.Unmap(p.Add(page)))
	release()
	assert.ErrorIs(t, s.Synchronize(t.Context()), device.ErrFault)
	_, err = d.Bytes(p, 3*page)
	assert.ErrorIs(t, err, device.ErrInvalid)
}

func TestPagesAndAliasesNeedNoDescriptors(t *testing.T) {
	descriptors := func() int {
		all, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		return len(all)
	}
	d, before := open(t), descriptors()
	p, err := d.Reserve(device.TiB)
	require.NoError(t, err)
	for i := range device.Size(100) {
		require.NoError(t, d.MapAt(p.Add(2*i*device.GiB), device.GiB))
		require.NoError(t, d.Alias(p.Add((2*i+1)*device.GiB), p))
	}
	assert.LessOrEqual(t, descriptors(), before)
}
