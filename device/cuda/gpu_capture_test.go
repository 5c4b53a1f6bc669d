//go:build gpu

package cuda

import (
	"errors"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

// underGlobalCapture calls f while this thread captures a fill on s as another
// library would, and returns nil if the capture ends well and replays.
func underGlobalCapture(t *testing.T, s *stream, f func()) error {
	const captureGlobal captureMode = 0
	d := s.dev
	p, err := d.Map(d.info.Granularity)
	require.NoError(t, err)
	require.NoError(t, s.Fill(p, 0, 2))
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	require.Equal(t, success, d.api.pushContext(d.context))
	defer d.api.popContext(nil)

	require.Equal(t, success, d.api.beginCapture(s.id, captureGlobal))
	assert.Equal(t, success, d.api.fill(p, 7, 2, s.id))
	f()
	mode := captureGlobal
	assert.Equal(t, success, d.api.exchangeMode(&mode))
	assert.Equal(t, captureGlobal, mode, "our calls leave the thread as they found it")
	g, err := s.EndCapture()
	if err != nil {
		return err
	}
	got := make([]byte, 2)
	err = errors.Join(g.Launch(s), s.Download(t.Context(), got, p), g.Close())
	assert.Equal(t, []byte{7, 7}, got)
	return err
}

func TestGPUCallsLeaveAGlobalCaptureIntact(t *testing.T) {
	d := openGPU(t)
	s, other := newStream(t, d), newStream(t, d)
	earlier, err := d.NewEvent()
	require.NoError(t, err)
	require.NoError(t, earlier.Record(s))
	require.NoError(t, s.Synchronize(t.Context()))

	var p device.Ptr
	pinAndUnpin := func() error {
		p, err := d.MapHost(d.info.Granularity)
		return errors.Join(err, d.UnmapHost(p))
	}
	calls := []struct {
		name string
		call func() error
	}{
		{"Map", func() (err error) { p, err = d.Map(d.info.Granularity); return err }},
		{"Evict", func() error { return d.Evict(p) }},
		{"Restore", func() error { return d.Restore(p) }},
		{"Unmap", func() error { return d.Unmap(p) }},
		{"Available", func() error { _, err := d.Available(); return err }},
		{"MapHost and UnmapHost", pinAndUnpin},
		{"the same by cuMemHostAlloc", func() error {
			defer func(forms []form) { d.hostForms = forms }(d.hostForms)
			d.hostForms = nil
			return pinAndUnpin()
		}},
		{"a copy within host memory, on another stream", func() error {
			p, err := d.MapHost(d.info.Granularity)
			return errors.Join(err, other.Copy(p+8, p, 8), other.Synchronize(t.Context()), d.UnmapHost(p))
		}},
		{"NewStream and Close", func() error {
			s, err := d.NewStream()
			if err != nil {
				return err
			}
			return s.Close()
		}},
		{"NewEvent, Record, Done and Close on another stream", func() error { return other.Synchronize(t.Context()) }},
		{"Done on an earlier event of the stream", func() error {
			done, err := earlier.Done()
			assert.True(t, done)
			return err
		}},
	}
	for caller, run := range map[string]func(func() error) error{
		"same thread": func(f func() error) error { return f() },
		"other thread": func(f func() error) error {
			result := make(chan error)
			go func() { result <- f() }()
			return <-result
		},
	} {
		t.Run(caller, func(t *testing.T) {
			for _, c := range calls {
				assert.NoError(t, underGlobalCapture(t, s, func() { assert.NoError(t, run(c.call), c.name) }), c.name)
			}

			release := holdOnGPU(t, s)
			defer release()
			require.NoError(t, earlier.Record(s))
			assert.NoError(t, underGlobalCapture(t, s, func() {
				defer release()
				assert.NoError(t, run(func() error {
					done, err := earlier.Done()
					assert.False(t, done)
					return err
				}))
			}), "Done on an earlier event that is still pending")
		})
	}

	assert.Error(t, underGlobalCapture(t, s, func() { d.api.eventQuery(earlier.(*event).id) }),
		"without the relaxed mode, the same query breaks the capture")
	assert.NoError(t, earlier.Close())
}
