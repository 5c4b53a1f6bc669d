package alloc_test

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

func errOf[T any](_ T, err error) error { return err }

func TestMisuseChangesNothing(t *testing.T) {
	r, other := newRig(t), newRig(t)
	stale := r.alloc(KiB)
	r.free(stale)
	live := r.alloc(KiB)
	require.Equal(t, stale.Ptr(), live.Ptr())
	front, err := live.Slice(0, 512)
	require.NoError(t, err)
	all, err := live.Slice(0, live.Size())
	require.NoError(t, err)
	foreign := other.alloc(KiB)
	closed := r.stream()
	require.NoError(t, closed.Close())
	r.free(r.alloc(30 * MiB))
	s, hold := r.DefaultStream(), alloc.NewHold("hold", nil)
	stats, snap, otherSnap := r.Stats(), r.Snapshot(), other.Snapshot()

	for name, c := range map[string]struct{ got, want error }{
		"zero size":               {errOf(r.Alloc(0, nil)), nil},
		"empty block":             {r.Free(alloc.Block{}), nil},
		"negative size":           {errOf(r.Alloc(-1, nil)), alloc.ErrInvalid},
		"most negative size":      {errOf(r.Alloc(math.MinInt64, nil)), alloc.ErrInvalid},
		"huge size":               {errOf(r.Alloc(1<<60, nil)), alloc.ErrOutOfMemory},
		"largest size":            {errOf(r.Alloc(math.MaxInt64, nil)), alloc.ErrOutOfMemory},
		"stale free":              {r.Free(stale), alloc.ErrFreed},
		"stale record":            {r.RecordStream(stale, nil), alloc.ErrFreed},
		"stale hold":              {r.Hold(stale, hold), alloc.ErrFreed},
		"stale fill":              {s.Fill(stale, 0), alloc.ErrFreed},
		"free of a slice":         {r.Free(front), alloc.ErrInvalid},
		"free of a whole slice":   {r.Free(all), alloc.ErrInvalid},
		"slice past the end":      {errOf(live.Slice(1, KiB)), alloc.ErrInvalid},
		"slice that overflows":    {errOf(live.Slice(math.MaxInt64, math.MaxInt64)), alloc.ErrInvalid},
		"slice before the start":  {errOf(live.Slice(-1, 1)), alloc.ErrInvalid},
		"upload past the end":     {s.Upload(front, make([]byte, 513)), alloc.ErrInvalid},
		"copy into a short block": {s.Copy(front, live), alloc.ErrInvalid},
		"overlapping copy":        {s.Copy(live, front), alloc.ErrInvalid},
		"foreign block":           {r.Free(foreign), alloc.ErrForeign},
		"foreign stream":          {errOf(r.Alloc(1, other.DefaultStream())), alloc.ErrForeign},
		"stream made by hand":     {errOf(r.Alloc(1, new(alloc.Stream))), alloc.ErrForeign},
		"record on foreign":       {r.RecordStream(live, other.DefaultStream()), alloc.ErrForeign},
		"wrap of another device":  {errOf(r.WrapStream(other.dev.DefaultStream())), alloc.ErrInvalid},
		"closed stream":           {errOf(r.Alloc(1, closed)), alloc.ErrClosed},
		"record on closed":        {r.RecordStream(live, closed), alloc.ErrClosed},
		"negative limit":          {r.SetLimit(-1), alloc.ErrInvalid},
		"nil hold":                {r.Hold(live, nil), alloc.ErrInvalid},
	} {
		assert.ErrorIs(t, c.got, c.want, name)
	}
	assert.Equal(t, stats, r.Stats())
	assert.Equal(t, snap, r.Snapshot())
	assert.Equal(t, otherSnap, other.Snapshot())

	empty, err := r.Alloc(0, nil)
	require.NoError(t, err)
	assert.Zero(t, empty)
	r.free(live)
	assert.ErrorContains(t, r.Free(live), "block 0x10000000000 (1 KiB) is already freed")
}

func TestUseAfterClose(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	b := r.allocOn(KiB, s)
	require.NoError(t, r.Close())
	assert.Zero(t, r.dev.Usage(), "live blocks and open streams go too")
	stats := r.Stats()
	assert.Zero(t, stats.AllocatedBytes.All.Current)

	for i, err := range []error{
		errOf(r.Alloc(1, nil)), errOf(r.Alloc(0, nil)), errOf(r.Alloc(1, s)), r.Free(b), r.Free(alloc.Block{}),
		r.RecordStream(b, nil), errOf(r.SegmentOf(b)), r.EmptyCache(), errOf(r.NewStream()), r.SetLimit(1),
		errOf(r.WrapStream(r.dev.DefaultStream())), s.Fill(b, 0), s.Synchronize(t.Context()),
	} {
		assert.ErrorIs(t, err, alloc.ErrClosed, "call %d", i)
	}
	assert.NoError(t, s.Close())
	assert.NoError(t, r.Close())
	assert.Equal(t, stats, r.Stats())
	assert.Empty(t, r.Snapshot().Segments)
}

func TestBadOptions(t *testing.T) {
	dev := newRig(t).dev
	for _, option := range []alloc.Option{alloc.WithLimit(-1), alloc.WithPolicy(9), alloc.WithTimeout(0), alloc.WithPatience(-time.Second)} {
		assert.ErrorIs(t, errOf(alloc.New(dev, option)), alloc.ErrInvalid)
	}
	assert.ErrorIs(t, errOf(alloc.New(device.Device(nil))), alloc.ErrInvalid)
}
