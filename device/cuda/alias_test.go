package cuda

import (
	"maps"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

var _ device.SpanImporter = (*Device)(nil)

func TestPagesMakeNoNeedlessCallAndAFaultLeaksNothing(t *testing.T) {
	f, d, _ := openFake(t)
	var p device.Ptr
	for _, step := range []struct {
		do    func() error
		calls []string
	}{
		{func() (err error) { p, err = d.Reserve(2 * unit); return err }, []string{"reserve"}},
		{func() error { return d.MapAt(p, unit) }, []string{"create", "map", "access"}},
		{func() error { return d.Alias(p.Add(unit), p) }, []string{"map", "access"}},
		{func() error { return d.Unmap(p) }, []string{"unmap"}},
		{func() error { return d.Alias(p, p.Add(unit)) }, []string{"map", "access"}},
		{func() error { return d.Unmap(p) }, []string{"unmap"}},
	} {
		before := maps.Clone(f.held)
		for n := range len(step.calls) + 1 {
			assert.ErrorIs(t, f.failing(n+1, step.do), device.ErrOutOfMemory)
			assert.Equal(t, before, f.held, "fault at %d of %v", n, step.calls)
		}
		assert.Equal(t, step.calls, f.callsOf(t, step.do))
	}

	unmap := func() error { return d.Unmap(p.Add(unit)) }
	unreserve := func() error { return d.Unreserve(p) }
	assert.Error(t, f.failing(3, unmap))
	assert.ErrorIs(t, unreserve(), device.ErrInvalid, "the mapping is not gone yet")
	assert.Equal(t, []string{"release"}, f.callsOf(t, unmap))
	assert.Error(t, f.failing(2, unreserve))
	assert.Equal(t, []string{"unreserve"}, f.callsOf(t, unreserve))
}

// Driver 580 fails now and then if one mapping of a physical allocation is made while another is taken down.
func TestTheMappingsOfOnePageChangeOneAtATime(t *testing.T) {
	f, d, _ := openFake(t)
	p, err := d.Reserve(3 * unit)
	require.NoError(t, err)
	require.NoError(t, d.MapAt(p, unit))
	require.NoError(t, d.Alias(p.Add(unit), p))
	shared := d.entries()[0].Value.aliases

	calls := 0
	checkLocked := func() {
		calls++
		if !assert.False(t, shared.mu.TryLock(), "call %d", calls) {
			shared.mu.Unlock()
		}
	}
	mapMemory, setAccess, unmapMemory := f.mapMemory, f.setAccess, f.unmapMemory
	f.mapMemory = func(p device.Ptr, size, offset device.Size, h physicalID, flags uint64) result {
		checkLocked()
		return mapMemory(p, size, offset, h, flags)
	}
	f.setAccess = func(p device.Ptr, size device.Size, list *access, n uintptr) result {
		checkLocked()
		return setAccess(p, size, list, n)
	}
	f.unmapMemory = func(p device.Ptr, size device.Size) result {
		checkLocked()
		return unmapMemory(p, size)
	}
	require.NoError(t, d.Alias(p.Add(2*unit), p))
	require.NoError(t, d.Unmap(p))
	assert.Equal(t, 3, calls)
}

func TestAPeerGetsPagesAndAliases(t *testing.T) {
	f, d, _ := openFake(t)
	p, err := d.Reserve(4 * unit)
	require.NoError(t, err)
	require.NoError(t, d.MapAt(p, unit))
	require.NoError(t, d.Alias(p.Add(unit), p))
	assert.Equal(t, []string{"get", "peer", "access", "access"}, f.callsOf(t, func() error { return d.AllowPeer(0) }))

	f.lastAccess = nil
	require.NoError(t, d.MapAt(p.Add(2*unit), unit))
	assert.Len(t, f.lastAccess, 2)
	f.lastAccess = nil
	require.NoError(t, d.Alias(p.Add(3*unit), p))
	assert.Len(t, f.lastAccess, 2)
}

func TestAFaultInAnImportIntoAReservationLeaksNothing(t *testing.T) {
	for route, calls := range map[device.Route][]string{
		device.Direct: {"map", "access"}, device.ByDescriptor: {"create", "map", "access"}, device.ByFabric: {"create", "map", "access"},
	} {
		f := openSharingFake(t, true)
		h := f.handle(t, route)
		p, err := f.importer.Reserve(unit)
		require.NoError(t, err)
		importAt := func() error { return f.importer.ImportAt(p, h) }
		before := maps.Clone(f.held)
		for n := range len(calls) + 1 {
			assert.Error(t, f.failing(n+1, importAt))
			assert.Equal(t, before, f.held, "%v, fault %d", route, n)
		}
		assert.Equal(t, calls, f.callsOf(t, importAt))
		assert.Equal(t, []access{{location: location{kind: locationDevice, id: 1}, flags: accessReadWrite}}, f.lastAccess)
		require.NoError(t, f.importer.Unmap(p))
		assert.Equal(t, before, f.held, "%v", route)
	}
}
