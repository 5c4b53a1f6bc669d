package cudevice_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorgonia.org/cu"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/replay"
	"github.com/segalloc/segalloc/contrib/cu/cudevice"
	"github.com/segalloc/segalloc/contrib/cu/internal/cutest"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/devicetest"
	"github.com/segalloc/segalloc/internal/testenv"
)

const unit = 2 * device.MiB

func TestMain(m *testing.M) { testenv.Run(func() { cutest.Main(m) }) }

func open(t *testing.T) *cudevice.Device {
	d, err := cudevice.Open(cudevice.Config{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, d.Close()) })
	return d
}

func mapped(t *testing.T, d device.Device, size device.Size) device.Ptr {
	p, err := d.Map(size)
	require.NoError(t, err)
	return p
}

func available(t *testing.T, d device.Device) device.Size {
	n, err := d.Available()
	require.NoError(t, err)
	return n
}

// held returns a stream that is busy until release is called.
func held(t *testing.T, d device.Device) (s device.Stream, release func()) {
	s, err := d.NewStream()
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.Close()) })
	return s, cutest.Hold(t, s)
}

func TestConformance(t *testing.T) {
	devicetest.Run(t, devicetest.Backend{Open: func(t *testing.T) device.Device { return open(t) }, Hold: cutest.Hold})
}

func TestConformanceOnOtherDrivers(t *testing.T) {
	for _, quirk := range []cutest.Quirk{cutest.Unaligned, cutest.Coherent} {
		t.Run(string(quirk), func(t *testing.T) {
			quirk.Set(t)
			TestConformance(t)
		})
	}
}

func TestReplayGivesEverythingBack(t *testing.T) {
	w, err := replay.Bundled()
	require.NoError(t, err)
	d := open(t)
	before := available(t, d)
	a, err := alloc.New(d)
	require.NoError(t, err)
	player, err := replay.NewPlayer(w, a)
	require.NoError(t, err)
	pass, err := player.Pass()
	require.NoError(t, err)
	t.Logf("%s: %+v, for %v requested", d.Info().Name, pass, w.PeakRequested)
	assert.InEpsilon(t, float64(w.PeakRequested), float64(pass.PeakReserved), 0.12, "the leeway of 10%, and some partly filled segments")
	assert.LessOrEqual(t, available(t, d), before-a.Stats().ReservedBytes.All.Current)
	require.NoError(t, player.Close())
	require.NoError(t, a.Close())
	assert.Eventually(t, func() bool { return available(t, d) >= before-16*unit }, 5*time.Second, time.Millisecond)
}

func TestMemoryUnmappedBehindWorkIsFreedAfterIt(t *testing.T) {
	for name, closed := range map[string]bool{"open stream": false, "closed stream": true} {
		t.Run(name, func(t *testing.T) {
			d := open(t)
			p := mapped(t, d, 64*unit)
			s, release := held(t, d)
			if closed {
				require.NoError(t, s.Close())
			}
			before := available(t, d)
			require.NoError(t, d.Unmap(p))
			assert.ErrorIs(t, d.DefaultStream().Fill(p, 0, 1), device.ErrInvalid)
			freed := func() bool { return available(t, d) >= before+60*unit }
			time.Sleep(20 * time.Millisecond)
			assert.False(t, freed())
			release()
			assert.Eventually(t, freed, 5*time.Second, time.Millisecond)
		})
	}
}

func TestMapWaitsAWhileForUnmappedMemory(t *testing.T) {
	d := open(t)
	most := (available(t, d) * 2 / 3).RoundUp(unit)
	p := mapped(t, d, most)
	_, err := d.Map(most)
	assert.ErrorIs(t, err, device.ErrOutOfMemory)
	assert.ErrorIs(t, err, cu.OutOfMemory)

	_, release := held(t, d)
	require.NoError(t, d.Unmap(p))
	cudevice.SetReclaimTimeout(t, 10*time.Millisecond)
	_, err = d.Map(most)
	assert.ErrorIs(t, err, device.ErrOutOfMemory)
	assert.ErrorContains(t, err, "still busy")

	cudevice.SetReclaimTimeout(t, time.Minute)
	time.AfterFunc(20*time.Millisecond, release)
	mapped(t, d, most)
}

func TestCloseFreesWhatIsMappedOrSetAside(t *testing.T) {
	other, d := open(t), open(t)
	mapped(t, d, 64*unit)
	p := mapped(t, d, 64*unit)
	s, release := held(t, d)
	before := available(t, other)
	require.NoError(t, d.Unmap(p))
	require.NoError(t, s.Close())
	release()
	require.NoError(t, d.Close())
	assert.GreaterOrEqual(t, available(t, other), before+120*unit)
}

func TestCopiesTakeAnyGoMemory(t *testing.T) {
	d := open(t)
	s, p := d.DefaultStream(), mapped(t, d, 5*unit)
	beside := &struct {
		pointer   *int
		from, got [4]byte
	}{pointer: new(int), from: [4]byte{1, 2, 3, 4}}
	require.NoError(t, s.Upload(p, beside.from[:]))
	require.NoError(t, s.Download(t.Context(), beside.got[:], p))
	assert.Equal(t, beside.from, beside.got)

	long, got := make([]byte, 5*unit-1), make([]byte, 5*unit-1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(long)
	require.NoError(t, s.Upload(p+1, long))
	require.NoError(t, s.Download(t.Context(), got, p+1))
	assert.True(t, bytes.Equal(long, got))
}

func TestLongCopiesOnACoherentGPU(t *testing.T) {
	cutest.Coherent.Set(t)
	TestCopiesTakeAnyGoMemory(t)
}

func TestBadRangesAndOrdinalsAreRefused(t *testing.T) {
	d := open(t)
	s, p := d.DefaultStream(), mapped(t, d, unit)
	assert.ErrorIs(t, s.Copy(p, p.Add(unit-1), 2), device.ErrInvalid)
	assert.ErrorIs(t, s.Copy(p.Add(unit-1), p, 2), device.ErrInvalid)
	assert.ErrorIs(t, s.Download(t.Context(), make([]byte, 1), p.Add(unit)), device.ErrInvalid)
	assert.ErrorIs(t, s.Fill(^device.Ptr(0), 0, 2), device.ErrInvalid)
	for _, ordinal := range []int{-1, 1 << 32} {
		_, err := cudevice.Open(cudevice.Config{Ordinal: ordinal})
		assert.ErrorIs(t, err, device.ErrInvalid)
	}
	_, err := d.WrapStream(2)
	assert.ErrorIs(t, err, device.ErrInvalid)
	assert.ErrorIs(t, d.Do(nil), device.ErrInvalid)
	assert.ErrorIs(t, d.Bind(nil), device.ErrInvalid)
}

func TestACrashIsAFaultAndUnmapCanBeTriedAgain(t *testing.T) {
	d := open(t)
	p := mapped(t, d, unit)
	t.Run("crashed", func(t *testing.T) {
		cutest.Crashed.Set(t)
		assert.ErrorIs(t, d.DefaultStream().Synchronize(t.Context()), device.ErrFault)
		assert.ErrorIs(t, d.Unmap(p), device.ErrFault)
	})
	assert.NoError(t, d.Unmap(p))
}

func TestCloseMeetsCallsInProgress(t *testing.T) {
	other := open(t)
	before := available(t, other)
	for round := range 20 {
		d := open(t)
		var calls sync.WaitGroup
		for range 3 {
			calls.Go(func() {
				var err error
				for err == nil {
					var p device.Ptr
					if p, err = d.Map(32 * unit); err == nil {
						err = errors.Join(d.DefaultStream().Synchronize(t.Context()), d.Unmap(p))
					}
				}
				if !errors.Is(err, device.ErrInvalid) { // Close took the mapping during Unmap
					assert.ErrorIs(t, err, device.ErrClosed)
				}
			})
		}
		time.Sleep(time.Duration(round) * 100 * time.Microsecond)
		assert.NoError(t, d.Close())
		calls.Wait()
	}
	assert.GreaterOrEqual(t, available(t, other), before-16*unit)
}
