package devicetest

import (
	"errors"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

func boundCallsOrder(f fixture) {
	first, second := f.stream(), f.stream()
	between, end := f.eventOn(first), f.eventOn(second)
	release := f.hold(first)
	require.NoError(f, device.Bind(f.Device, func(o device.Orderer) error {
		return errors.Join(o.Record(between, first), o.Wait(second, between), o.Record(end, second))
	}))
	f.stillRunning(end)
	release()
	f.await(end)
}

func eventsTime(f fixture) {
	const held = 20 * time.Millisecond
	timer, s := optional[device.Timer](f, f.Device), f.stream()
	record := func() device.Event {
		e, err := timer.NewTimedEvent()
		require.NoError(f, err)
		f.Cleanup(func() { assert.NoError(f, e.Close()) })
		require.NoError(f, e.Record(s))
		return e
	}
	before, start := time.Now(), record()
	f.await(start)
	release, end := f.hold(s), record()
	_, err := timer.Elapsed(start, end)
	assert.ErrorIs(f, err, device.ErrInvalid, "not done")
	time.Sleep(held)
	release()
	f.await(end)
	elapsed, err := timer.Elapsed(start, end)
	require.NoError(f, err)
	assert.GreaterOrEqual(f, elapsed, held*9/10)
	assert.LessOrEqual(f, elapsed, time.Since(before)*11/10)

	plain := f.eventOn(s)
	f.await(plain)
	_, err = timer.Elapsed(start, plain)
	assert.ErrorIs(f, err, device.ErrInvalid, "not timed")
}
