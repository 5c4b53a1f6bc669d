package stress_test

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/stress"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/hooks"
)

const brief = 150 * time.Millisecond

func openHost(t *testing.T) *host.Device {
	dev, err := host.Open(host.Config{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, dev.Close()) })
	return dev
}

func openSim(t *testing.T) *sim.Device {
	dev, err := sim.Open(sim.Config{})
	require.NoError(t, err)
	return dev
}

func twoSims(t *testing.T) []device.Device { return []device.Device{openSim(t), openSim(t)} }

func run(t *testing.T, c stress.Config) *stress.Report {
	if c.Goroutines == 0 {
		c.Goroutines = 4
	}
	c.Seed = uint64(time.Now().UnixNano())
	report, err := stress.Run(t.Context(), c)
	require.NoError(t, err)
	return report
}

// sound runs briefly, and returns how often each activity was done.
func sound(t *testing.T, c stress.Config) map[string]int64 {
	c.Duration = brief
	report := run(t, c)
	require.NoError(t, report.Err(), "%v", report)
	done := map[string]int64{}
	for _, a := range report.Activities {
		done[a.Name] = a.Done
		assert.Positive(t, a.Done, a.Name)
	}
	assert.Equal(t, done["allocate"], done["free"])
	assert.Greater(t, report.Ops, 2*done["allocate"])
	return done
}

const reportedActivities = `
allocate free verify reuse_in_flight cross_stream_free cross_goroutine_free pin spoil upload upload_pinned borrow scope
stale_free racing_frees close_stream close_pool capture out_of_memory empty_cache pause_keeping pause_discarding snapshot
audit target_attach target_use target_close target_order target_stuck target_stuck_at_limit group_attach collective
group_close group_close_in_flight group_abort group_abort_in_flight group_abort_hung fault_driver_failure fault_driver_stall
fault_register_failure fault_deregister_failure fault_target_stall
resize page_churn page_map page_alias spanning_block resize_in_pages target_attach_to_pages collective_on_span`

func TestHostWithFaults(t *testing.T) {
	t.Parallel()
	devices := []device.Device{openHost(t), openHost(t)}
	done := sound(t, stress.Config{Devices: devices, Faults: true})
	assert.ElementsMatch(t, strings.Fields(reportedActivities), slices.Collect(maps.Keys(done)))
	for _, dev := range devices {
		left, err := dev.Available()
		require.NoError(t, err)
		assert.Equal(t, dev.Info().Capacity, left)
	}
}

func TestSimIsLeftEmpty(t *testing.T) {
	t.Parallel()
	devices := append(twoSims(t), openSim(t))
	assert.NotContains(t, sound(t, stress.Config{Devices: devices, Goroutines: 1}), "fault_driver_failure")
	for _, dev := range devices {
		assert.Zero(t, dev.(*sim.Device).Usage())
	}
}

// bare has none of the optional interfaces.
type bare struct{ device.Device }

type bareStream struct{ device.Stream }

type bareEvent struct{ device.Event }

func (d bare) DefaultStream() device.Stream { return bareStream{d.Device.DefaultStream()} }

func (d bare) NewStream() (device.Stream, error) {
	s, err := d.Device.NewStream()
	return bareStream{s}, err
}

func (d bare) NewEvent() (device.Event, error) {
	e, err := d.Device.NewEvent()
	return bareEvent{e}, err
}

func (s bareStream) Wait(e device.Event) error   { return s.Stream.Wait(e.(bareEvent).Event) }
func (e bareEvent) Record(s device.Stream) error { return e.Event.Record(s.(bareStream).Stream) }

type closingCard struct {
	card
	open *atomic.Int64
}

func (c closingCard) Close() error {
	if c.open.Add(-1); len(c.card) > 0 {
		return errors.New("closed with registrations")
	}
	return nil
}

func TestAUsersDeviceAndTarget(t *testing.T) {
	t.Parallel()
	var open atomic.Int64
	done := sound(t, stress.Config{
		Devices: []device.Device{bare{openHost(t)}},
		NewTarget: func(int) (hooks.Target, error) {
			open.Add(1)
			return closingCard{card{}, &open}, nil
		},
	})
	for _, name := range []string{"capture", "upload_pinned", "pause_keeping", "pause_discarding", "group_abort_hung", "page_map"} {
		assert.NotContains(t, done, name)
	}
	assert.Zero(t, open.Load())
}

type busyCard struct{ card }

func (busyCard) Close() error { return alloc.ErrBusy }

func TestATargetThatCannotCloseIsAViolation(t *testing.T) {
	report := run(t, stress.Config{Devices: twoSims(t), Duration: brief, NewTarget: func(int) (hooks.Target, error) { return busyCard{card{}}, nil }})
	requireFinding(t, report, stress.Violation, `closing "target`)
}

func TestTheContextEndsARun(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	dev := openSim(t)
	report, err := stress.Run(ctx, stress.Config{Devices: []device.Device{dev}, Duration: time.Hour, Progress: func(r *stress.Report) {
		if r.Ops > 100 {
			cancel()
		}
	}})
	require.NoError(t, err)
	assert.NoError(t, report.Err())
	assert.True(t, report.Interrupted)
	assert.Contains(t, report.String(), "interrupted")
	assert.Zero(t, dev.Usage())
}

func TestAnActivityThatNeverSucceedsIsAViolation(t *testing.T) {
	t.Parallel()
	report := run(t, stress.Config{
		Devices: twoSims(t), Goroutines: 2, Duration: brief, Timeout: 3 * time.Second,
		NewGroup: func(context.Context, []*hooks.Hooks, ...comm.Option) (comm.Ranks, error) {
			time.Sleep(10 * time.Millisecond)
			return nil, alloc.ErrBusy
		},
	})
	assert.EqualValues(t, 1, report.Violations)
	assert.ErrorContains(t, report.Err(), "group_attach (memory is still in use), collective")
}

func TestBadInput(t *testing.T) {
	one := []device.Device{openSim(t)}
	for _, c := range []stress.Config{
		{}, {Devices: []device.Device{nil}}, {Devices: []device.Device{(*host.Device)(nil)}},
		{Devices: one, Duration: -1}, {Devices: one, Timeout: -1},
		{Devices: one, Goroutines: -1}, {Devices: one, Goroutines: 1 << 30},
	} {
		_, err := stress.Run(t.Context(), c)
		assert.ErrorIs(t, err, alloc.ErrInvalid, "%+v", c)
	}

	small, err := sim.Open(sim.Config{Capacity: 8 * device.MiB})
	require.NoError(t, err)
	_, err = stress.Run(t.Context(), stress.Config{Devices: []device.Device{small}})
	assert.ErrorIs(t, err, alloc.ErrOutOfMemory)
	require.NoError(t, small.Close())
	_, err = stress.Run(t.Context(), stress.Config{Devices: []device.Device{small}})
	assert.ErrorIs(t, err, alloc.ErrClosed)

	report := run(t, stress.Config{Devices: one, NewGroup: func(context.Context, []*hooks.Hooks, ...comm.Option) (comm.Ranks, error) { return nil, nil }})
	assert.ErrorContains(t, report.Err(), "NewGroup has not attached rank 0")
	report = run(t, stress.Config{Devices: one, NewTarget: func(int) (hooks.Target, error) { return nil, nil }})
	assert.ErrorContains(t, report.Err(), "NewTarget has returned nil")
}
