//go:build gpu

package cuda

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/mappings"
)

func newStream(t *testing.T, d *Device) *stream {
	s, err := d.NewStream()
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.Close()) })
	return s.(*stream)
}

func timed(t *testing.T, f func() error) time.Duration {
	start := time.Now()
	require.NoError(t, f())
	return time.Since(start)
}

func TestGPUEvictReturnsMemory(t *testing.T) {
	const size = 4 * device.GiB
	d := openGPU(t)
	available := func() device.Size {
		n, err := d.Available()
		require.NoError(t, err)
		return n
	}
	p, err := d.Map(size)
	require.NoError(t, err)
	mapped := available()
	evict := timed(t, func() error { return d.Evict(p) })
	evicted := available()
	restore := timed(t, func() error { return d.Restore(p) })
	assert.GreaterOrEqual(t, evicted-mapped, size)
	assert.GreaterOrEqual(t, evicted-available(), size)
	t.Logf("%s: evicting %v returned %v in %v; restoring took %v", d.info.Name, size, evicted-mapped, evict, restore)
}

// The log has the figures behind the order in which MapHost tries each source.
func TestGPUSourcesOfPinnedMemory(t *testing.T) {
	const size, busy = 256 * device.MiB, 300 * time.Millisecond
	for i, name := range []string{"NUMA node", "host", "cuMemHostAlloc"} {
		t.Run(name, func(t *testing.T) {
			d := openGPU(t)
			d.hostForms = d.hostForms[i:min(i+1, len(d.hostForms))]
			s := newStream(t, d)
			var first device.Ptr
			pin := timed(t, func() (err error) { first, err = d.MapHost(size); return err })
			e, err := d.at(first, mappings.OnHost)
			require.NoError(t, err)
			if len(d.hostForms) > 0 && e.Value.form == nil {
				t.Skip("the driver refuses it")
			}
			second, err := d.MapHost(size)
			require.NoError(t, err)
			p, err := d.Map(size)
			require.NoError(t, err)

			for _, c := range []struct {
				name     string
				dst, src device.Ptr
			}{{"to the GPU", p, first}, {"from the GPU", second, p}, {"host to host", first, second}} {
				best := time.Hour
				for range 3 {
					best = min(best, timed(t, func() error {
						require.NoError(t, s.Copy(c.dst, c.src, size))
						return s.Synchronize(t.Context())
					}))
				}
				release := holdOnGPU(t, s)
				time.AfterFunc(busy, release)
				enqueue := timed(t, func() error { return s.Copy(c.dst, c.src, size) })
				release()
				require.NoError(t, s.Synchronize(t.Context()))
				assert.Less(t, enqueue, busy/2, "a copy %s waited", c.name)
				t.Logf("%s: %.1f GB/s, enqueued behind a busy stream in %v", c.name, float64(size)/float64(best), enqueue)
			}

			release := holdOnGPU(t, s)
			defer release()
			time.AfterFunc(busy, release)
			unpin := timed(t, func() error { return d.UnmapHost(first) })
			if len(d.hostForms) > 0 {
				assert.Less(t, unpin, busy/2, "unmapping waited")
			}
			t.Logf("%v mapped in %v, and unmapped beside a stream busy for %v in %v", size, pin, busy, unpin)
		})
	}
}
