package devicetest

import (
	"bytes"
	"sync"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

func (f fixture) aliaser() device.Aliaser { return optional[device.Aliaser](f, f.Device) }

// reserve makes a reservation of so many units. It returns a function that gives the address of each.
func (f fixture) reserve(units device.Size) (at func(unit device.Size) device.Ptr) {
	p, err := f.aliaser().Reserve(units * f.unit)
	require.NoError(f, err)
	return func(unit device.Size) device.Ptr { return p.Add(unit * f.unit) }
}

// write fills n bytes and waits for that.
func (f fixture) write(s device.Stream, p device.Ptr, value byte, n device.Size) {
	require.NoError(f, s.Fill(p, value, n))
	require.NoError(f, s.Synchronize(f.Context()))
}

func reservationsAreFree(f fixture) {
	aliaser, before := f.aliaser(), f.available()
	var starts []device.Ptr
	for range 4 {
		p, err := aliaser.Reserve(device.TiB)
		require.NoError(f, err)
		assert.Zero(f, device.Size(p)%f.unit)
		for _, q := range starts {
			assert.True(f, p.Add(device.TiB) <= q || q.Add(device.TiB) <= p, "%v overlaps %v", p, q)
		}
		starts = append(starts, p)
	}
	assert.Greater(f, f.available(), before-32*f.unit)
	require.NoError(f, aliaser.Unreserve(starts[0]))
	assert.ErrorIs(f, aliaser.Unreserve(starts[0]), device.ErrInvalid)
	require.NoError(f, aliaser.MapAt(starts[1].Add(device.TiB-f.unit), f.unit)) // left for Close
}

func copiesSpan(f fixture) {
	aliaser, s := f.aliaser(), f.stream()
	first, second := f.reserve(4), f.reserve(4)
	require.NoError(f, aliaser.MapAt(first(0), f.unit))
	require.NoError(f, aliaser.MapAt(first(1), 2*f.unit))
	require.NoError(f, aliaser.MapAt(first(3), f.unit))
	require.NoError(f, s.Fill(first(0), '.', 4*f.unit))
	require.NoError(f, s.Upload(first(1)-2, []byte("span")))
	require.NoError(f, s.Copy(first(3)-1, first(1)-2, 4))
	f.expect(s, first(3)-2, []byte(".span."))

	// The second reservation has the same memory in the opposite order.
	require.NoError(f, aliaser.Alias(second(0), first(3)))
	require.NoError(f, aliaser.Alias(second(1), first(1)))
	require.NoError(f, aliaser.Alias(second(3), first(0)))
	f.expect(s, second(1)-2, []byte("..an.."))
	whole := f.memory(4 * f.unit)
	require.NoError(f, s.Copy(whole, second(0), 4*f.unit))
	f.expect(s, whole, []byte("pan."))
	f.expect(s, whole.Add(4*f.unit-3), []byte(".sp"))

	require.NoError(f, s.Fill(second(1)-1, '#', 2*f.unit+2))
	f.expect(s, first(0), []byte("#."))
	f.expect(s, first(3)-1, []byte("#pan"))
	f.expect(s, first(4)-2, []byte(".#"))
}

func aliasesShareMemory(f fixture) {
	aliaser, s, size := f.aliaser(), f.stream(), 64*f.unit
	at := f.reserve(3 * 64)
	require.NoError(f, aliaser.MapAt(at(0), size))
	for _, source := range []device.Ptr{at(0), f.memory(size)} {
		before := f.available()
		require.NoError(f, aliaser.Alias(at(64), source))
		require.NoError(f, aliaser.Alias(at(128), at(64)))
		assert.Greater(f, f.available(), before-size/2)
		f.write(s, source.Add(size-2), 7, 2)

		require.NoError(f, f.Unmap(source))
		require.NoError(f, f.Unmap(at(64)))
		assert.Less(f, f.available(), before+size/2)
		f.expect(s, at(192)-2, []byte{7, 7})
		before = f.available()
		require.NoError(f, f.Unmap(at(128)))
		assert.GreaterOrEqual(f, f.available(), before+size)
	}
}

func addressesStayReserved(f fixture) {
	aliaser, s, at := f.aliaser(), f.stream(), f.reserve(2)
	require.NoError(f, aliaser.MapAt(at(0), f.unit))
	require.NoError(f, aliaser.Alias(at(1), at(0)))
	f.write(s, at(0), 1, 1)
	require.NoError(f, f.Unmap(at(0)))
	assert.ErrorIs(f, f.Unmap(at(0)), device.ErrInvalid)
	assert.ErrorIs(f, s.Fill(at(0), 0, 1), device.ErrInvalid)
	assert.NotEqual(f, at(0), f.memory(f.unit))

	require.NoError(f, aliaser.MapAt(at(0), f.unit))
	f.write(s, at(0), 2, 1)
	f.expect(s, at(1), []byte{1})
	require.NoError(f, f.Unmap(at(0)))
	require.NoError(f, f.Unmap(at(1)))
	require.NoError(f, aliaser.Unreserve(at(0)))
	assert.ErrorIs(f, aliaser.MapAt(at(0), f.unit), device.ErrInvalid)
}

func sharedMemoryStays(f fixture) {
	aliaser, pager, s, at := f.aliaser(), f.pager(), f.stream(), f.reserve(3)
	require.NoError(f, aliaser.MapAt(at(0), f.unit))
	require.NoError(f, aliaser.Alias(at(1), at(0)))
	f.write(s, at(0), 1, f.unit)
	require.NoError(f, pager.Evict(at(0)))
	f.expect(s, at(1), []byte{1})
	require.NoError(f, pager.Restore(at(0)))
	f.write(s, at(0), 2, f.unit)
	require.NoError(f, pager.Restore(at(1)))
	f.expect(s, at(1), []byte{1})

	require.NoError(f, f.Unmap(at(0)))
	require.NoError(f, pager.Evict(at(1)))
	assert.ErrorIs(f, aliaser.Alias(at(2), at(1)), device.ErrInvalid)
	assert.ErrorIs(f, aliaser.MapAt(at(1), f.unit), device.ErrInvalid)
	assert.ErrorIs(f, aliaser.Unreserve(at(0)), device.ErrInvalid)

	require.NoError(f, pager.Restore(at(1)))
	require.NoError(f, aliaser.Alias(at(2), at(1)))
	require.NoError(f, s.Fill(at(1), 3, 1))
	f.expect(s, at(2), []byte{3})
}

func aliasingDoesNotWait(f fixture) {
	aliaser, s := f.aliaser(), f.stream()
	release := f.hold(s)
	busy := f.eventOn(s)
	at := f.reserve(2)
	require.NoError(f, aliaser.MapAt(at(0), f.unit))
	require.NoError(f, aliaser.Alias(at(1), at(0)))
	require.NoError(f, f.Unmap(at(0)))
	require.NoError(f, f.Unmap(at(1)))
	require.NoError(f, aliaser.Unreserve(at(0)))
	f.stillRunning(busy)
	release()
	f.await(busy)
}

func anyGoroutineAliases(f fixture) {
	const goroutines = 8
	aliaser, at, source := f.aliaser(), f.reserve(goroutines), f.memory(f.unit)
	f.write(f.stream(), source, 5, 16)
	var wg sync.WaitGroup
	for i := range device.Size(goroutines) {
		s := f.stream()
		wg.Go(func() {
			for range 10 {
				if !assert.NoError(f, aliaser.Alias(at(i), source)) {
					return
				}
				f.expect(s, at(i), bytes.Repeat([]byte{5}, 16))
				assert.NoError(f, f.Unmap(at(i)))
			}
		})
	}
	wg.Wait()
	assert.NoError(f, aliaser.Unreserve(at(0)))
}

func badAliasing(f fixture) {
	aliaser := f.aliaser()
	for size, want := range map[device.Size]error{
		0: device.ErrInvalid, -f.unit: device.ErrInvalid, f.unit + 1: device.ErrInvalid, 1 << 62: device.ErrOutOfMemory,
	} {
		_, err := aliaser.Reserve(size)
		assert.ErrorIs(f, err, want, "size %d", size)
	}
	at, whole := f.reserve(8), f.memory(2*f.unit)
	require.NoError(f, aliaser.MapAt(at(3), 2*f.unit))
	for _, bad := range []device.Ptr{0, whole, at(0) + 512, at(-1), at(2), at(3), at(4), at(7)} {
		assert.ErrorIs(f, aliaser.MapAt(bad, 2*f.unit), device.ErrInvalid, "at %v", bad)
		assert.ErrorIs(f, aliaser.Alias(bad, whole), device.ErrInvalid, "at %v", bad)
	}
	for _, size := range []device.Size{0, -f.unit, f.unit + 1} {
		assert.ErrorIs(f, aliaser.MapAt(at(0), size), device.ErrInvalid, "size %d", size)
	}
	for _, source := range []device.Ptr{0, at(0), at(4)} {
		assert.ErrorIs(f, aliaser.Alias(at(0), source), device.ErrInvalid, "source %v", source)
	}
	for _, bad := range []device.Ptr{0, whole, at(0), at(1)} {
		assert.ErrorIs(f, aliaser.Unreserve(bad), device.ErrInvalid, "at %v", bad)
	}
	assert.ErrorIs(f, f.Unmap(at(0)), device.ErrInvalid)
	assert.NoError(f, aliaser.Alias(at(0), whole), "the refused calls hold nothing")

	tooMany := f.Info().Capacity/f.unit + 1
	assert.ErrorIs(f, aliaser.MapAt(f.reserve(tooMany)(0), tooMany*f.unit), device.ErrOutOfMemory)

	closed := f.another()
	require.NoError(f, closed.Close())
	_, err := closed.aliaser().Reserve(f.unit)
	assert.ErrorIs(f, err, device.ErrClosed)
}
