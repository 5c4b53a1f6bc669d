package devicetest

import (
	"errors"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

func (f fixture) spanImporter() device.SpanImporter {
	return optional[device.SpanImporter](f, f.Device)
}

// alias returns an alias in a reservation of its own. The mapping that it was made from is gone.
func (f fixture) alias() device.Ptr {
	at, source := f.reserve(1), f.memory(f.unit)
	require.NoError(f, f.aliaser().Alias(at(0), source))
	require.NoError(f, f.Unmap(source))
	return at(0)
}

func importsOfAliases(f fixture) {
	g := f.another()
	mine, theirs := f.stream(), g.stream()
	f.eachRoute(g, f.alias, func(p, q device.Ptr) {
		f.write(mine, p, 1, 2)
		require.NoError(f, f.Unmap(p))
		require.NoError(f, f.aliaser().MapAt(p, f.unit))
		f.write(mine, p, 9, 2)
		g.expect(theirs, q, []byte{1, 1})
		require.NoError(f, g.Unmap(q))
	})
}

func importsSpan(f fixture) {
	f.spanImporter()
	mine := f.stream()
	for _, g := range []fixture{f.another(), f} {
		theirs, at := g.stream(), g.reserve(3)
		for _, route := range []device.Route{device.Direct, device.ByDescriptor, device.ByFabric} {
			page := f.reserve(1)(0)
			require.NoError(f, f.aliaser().MapAt(page, f.unit))
			sources := []device.Ptr{page, f.memory(f.unit), f.alias()}
			if !f.importSideBySide(g, at(0), sources, route) {
				continue
			}
			g.write(theirs, at(0), '.', 3*f.unit)
			g.write(theirs, at(1)-1, '#', f.unit+2)
			f.expect(mine, sources[0].Add(f.unit-2), []byte(".#"))
			f.expect(mine, sources[1], []byte("##"))
			f.expect(mine, sources[2], []byte("#."))

			for _, p := range sources {
				require.NoError(f, f.Unmap(p))
			}
			g.expect(theirs, at(2)-1, []byte("##."))
			for unit := range device.Size(3) {
				require.NoError(f, g.Unmap(at(unit)))
			}
		}
		require.NoError(f, g.aliaser().Unreserve(at(0)))
	}
}

// importSideBySide reports whether the route is open. The direct one must be.
func (f fixture) importSideBySide(to fixture, at device.Ptr, sources []device.Ptr, route device.Route) bool {
	for _, p := range sources {
		h, err := f.sharer().Export(p, route)
		if route != device.Direct && errors.Is(err, errors.ErrUnsupported) {
			f.Logf("no export by %v", route)
			return false
		}
		require.NoError(f, err)
		require.NoError(f, to.spanImporter().ImportAt(at, h))
		if route == device.ByDescriptor {
			require.NoError(f, h.File.Close())
		}
		at = at.Add(h.Size)
	}
	return true
}

func badSpanImports(f fixture) {
	g := f.another()
	importer, at := g.spanImporter(), g.reserve(3*64)
	h, err := f.sharer().Export(f.memory(64*f.unit), device.Direct)
	require.NoError(f, err)
	before := g.available()
	require.NoError(f, importer.ImportAt(at(64), h)) // left for Close
	assert.Greater(f, g.available(), before-32*f.unit)

	for _, bad := range []device.Ptr{0, at(0) + 512, at(1), at(64), at(129)} {
		assert.ErrorIs(f, importer.ImportAt(bad, h), device.ErrInvalid, "at %v", bad)
	}
	smaller := h
	smaller.Size = f.unit
	for _, bad := range []device.Handle{{}, {Route: device.Direct, Size: f.unit}, {Route: device.ByDescriptor, Size: f.unit}, smaller} {
		assert.ErrorIs(f, importer.ImportAt(at(0), bad), device.ErrInvalid)
	}
	assert.ErrorIs(f, importer.Alias(at(0), at(64)), device.ErrInvalid)
	assert.ErrorIs(f, importer.Unreserve(at(0)), device.ErrInvalid)
	_, err = importer.Export(at(64), device.Direct)
	assert.ErrorIs(f, err, device.ErrInvalid)

	h, err = f.sharer().Export(f.counters(), device.Direct)
	require.NoError(f, err)
	assert.ErrorIs(f, importer.ImportAt(at(0), h), device.ErrInvalid, "host memory")
}
