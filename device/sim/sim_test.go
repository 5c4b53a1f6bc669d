package sim_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/devicetest"
	"github.com/segalloc/segalloc/device/sim"
)

func open(t *testing.T, capacity device.Size) *sim.Device {
	d, err := sim.Open(sim.Config{Capacity: capacity})
	require.NoError(t, err)
	return d
}

func TestConformance(t *testing.T) {
	devicetest.Run(t, devicetest.Backend{
		Open: func(t *testing.T) device.Device { return open(t, 0) },
		Hold: func(_ *testing.T, s device.Stream) func() { return s.(*sim.Stream).Hold() },
	})
}

func TestCapacityAndAddressReuse(t *testing.T) {
	d := open(t, 6*device.MiB)
	p, err := d.Map(4 * device.MiB)
	require.NoError(t, err)
	_, err = d.Map(4 * device.MiB)
	require.ErrorIs(t, err, device.ErrOutOfMemory)
	require.NoError(t, d.Unmap(p))
	again, err := d.Map(4 * device.MiB)
	require.NoError(t, err)
	assert.Equal(t, p, again)

	_, err = sim.Open(sim.Config{Capacity: -1})
	assert.ErrorIs(t, err, device.ErrInvalid)
}

func TestAFaultedCallDoesNothing(t *testing.T) {
	d := open(t, 0)
	p, err := d.Map(2 * device.MiB)
	require.NoError(t, err)
	fault := errors.New("injected")
	var seen []sim.Call
	d.Intercept(func(c sim.Call) error { seen = append(seen, c); return fault })

	assert.ErrorIs(t, d.Unmap(p), fault)
	_, err = d.NewEvent()
	assert.ErrorIs(t, err, fault)
	assert.Equal(t, []sim.Call{{Op: sim.OpUnmap, Ptr: p}, {Op: sim.OpNewEvent}}, seen)
	assert.Equal(t, sim.Usage{Mappings: 1, Bytes: 2 * device.MiB}, d.Usage())

	d.Intercept(nil)
	assert.NoError(t, d.Unmap(p))
	assert.Zero(t, d.Usage())
}

var _ interface {
	device.Pager
	device.Pinner
} = (*sim.Device)(nil)

func TestUsageCountsEachKindOfMemory(t *testing.T) {
	d := open(t, 4*device.MiB)
	p, err := d.Map(4 * device.MiB)
	require.NoError(t, err)
	var seen []sim.Call
	d.Intercept(func(c sim.Call) error { seen = append(seen, c); return nil })
	pinned, err := d.MapHost(8 * device.MiB)
	require.NoError(t, err)
	require.NoError(t, d.Evict(p))
	assert.Equal(t, sim.Usage{Mappings: 1, HostBytes: 8 * device.MiB}, d.Usage())
	assert.False(t, d.Mapped(p, 1))

	require.NoError(t, d.Restore(p))
	require.NoError(t, d.UnmapHost(pinned))
	assert.Equal(t, sim.Usage{Mappings: 1, Bytes: 4 * device.MiB}, d.Usage())
	assert.True(t, d.Mapped(p, 1))
	assert.Equal(t, []sim.Call{
		{Op: sim.OpMapHost, Size: 8 * device.MiB}, {Op: sim.OpEvict, Ptr: p}, {Op: sim.OpRestore, Ptr: p}, {Op: sim.OpUnmapHost, Ptr: pinned},
	}, seen)
}

func newStream(t *testing.T, d *sim.Device) *sim.Stream {
	s, err := d.NewStream()
	require.NoError(t, err)
	return s.(*sim.Stream)
}

func TestALaunchChecksItsRanges(t *testing.T) {
	d := open(t, 0)
	s := newStream(t, d)
	p, err := d.Map(2 * device.MiB)
	require.NoError(t, err)
	require.NoError(t, s.BeginCapture())
	require.NoError(t, s.Fill(p, 0, 8))
	g, err := s.EndCapture()
	require.NoError(t, err)
	assert.Equal(t, 1, d.Usage().Graphs)

	require.NoError(t, d.Evict(p))
	assert.ErrorContains(t, g.Launch(s), "evicted")
	require.NoError(t, d.Unmap(p))
	assert.ErrorContains(t, g.Launch(s), "not inside one mapping")
	require.NoError(t, errors.Join(g.Close(), g.Close(), s.Close()))
	assert.Zero(t, d.Usage())
}

func TestAFaultedEndStillEndsTheCapture(t *testing.T) {
	d := open(t, 0)
	s := newStream(t, d)
	require.NoError(t, s.BeginCapture())
	fault := errors.New("injected")
	d.Intercept(func(sim.Call) error { return fault })
	_, err := s.EndCapture()
	assert.ErrorIs(t, err, fault)
	d.Intercept(nil)
	assert.NoError(t, s.Synchronize(t.Context()))
}

func TestCapturesDoNotMix(t *testing.T) {
	d := open(t, 0)
	first, second := newStream(t, d), newStream(t, d)
	e, err := d.NewEvent()
	require.NoError(t, err)
	require.NoError(t, errors.Join(first.BeginCapture(), second.BeginCapture(), e.Record(first)))
	assert.ErrorIs(t, second.Wait(e), device.ErrInvalid)
	for _, s := range []*sim.Stream{first, second} {
		_, err := s.EndCapture()
		assert.ErrorContains(t, err, "another capture")
	}
	assert.ErrorContains(t, second.Wait(e), "has ended")

	require.NoError(t, errors.Join(first.BeginCapture(), e.Record(first), second.Wait(e)))
	assert.ErrorContains(t, d.DefaultStream().Wait(e), "default stream")
	require.NoError(t, first.Close())
	assert.NoError(t, second.Synchronize(t.Context()), "closing the first stream ends the capture")
}

func TestPagesAreSeenByTheHookAndCountOnce(t *testing.T) {
	const page = 2 * device.MiB
	d := open(t, page)
	var seen []sim.Call
	d.Intercept(func(c sim.Call) error { seen = append(seen, c); return nil })
	p, err := d.Reserve(2 * page)
	require.NoError(t, err)
	q := p.Add(page)
	require.NoError(t, errors.Join(d.MapAt(p, page), d.Alias(q, p)))
	assert.Equal(t, sim.Usage{Mappings: 2, Reservations: 1, Bytes: page}, d.Usage())
	require.NoError(t, errors.Join(d.Unmap(p), d.Unmap(q), d.Unreserve(p)))
	assert.Zero(t, d.Usage())
	assert.Equal(t, []sim.Call{
		{Op: sim.OpReserve, Size: 2 * page}, {Op: sim.OpMap, Ptr: p, Size: page}, {Op: sim.OpAlias, Ptr: q, Source: p},
		{Op: sim.OpUnmap, Ptr: p}, {Op: sim.OpUnmap, Ptr: q}, {Op: sim.OpUnreserve, Ptr: p},
	}, seen)
}

func TestARangeSpansOnlyNeighboursOfOneReservation(t *testing.T) {
	const page = 2 * device.MiB
	d := open(t, 0)
	p, err := d.Reserve(3 * page)
	require.NoError(t, err)
	next, err := d.Reserve(page)
	require.NoError(t, err)
	require.Equal(t, p.Add(3*page), next)
	require.NoError(t, errors.Join(d.MapAt(p, page), d.MapAt(p.Add(2*page), page), d.MapAt(next, page)))
	assert.False(t, d.Mapped(p, 3*page), "a gap in the middle")
	assert.False(t, d.Mapped(p, page+1), "a gap at the end")
	assert.False(t, d.Mapped(p.Add(2*page-1), 2), "a gap at the start")
	assert.False(t, d.Mapped(next-1, 2), "two reservations")

	require.NoError(t, d.MapAt(p.Add(page), page))
	assert.True(t, d.Mapped(p, 3*page))
	require.NoError(t, d.Evict(p.Add(page)))
	assert.ErrorContains(t, d.DefaultStream().Fill(p, 0, 3*page), "evicted")
}
