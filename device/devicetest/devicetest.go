// Package devicetest is the conformance suite for implementations of [device.Device].
// The tests of [device.Pager], [device.Pinner], [device.Timer], [device.Aliaser], [device.Sharer],
// [device.SpanImporter] and [device.Capturer] are skipped on a back end that lacks them.
package devicetest

import (
	"bytes"
	"context"
	"math"
	"reflect"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

// Backend is what the suite needs of the back end under test.
type Backend struct {
	// Open returns a fresh device. The suite closes it.
	Open func(t *testing.T) device.Device
	// Hold enqueues work on s that runs until release is called, once.
	Hold func(t *testing.T, s device.Stream) (release func())
}

// Run runs the suite as subtests of t.
func Run(t *testing.T, b Backend) {
	for _, c := range []struct {
		name string
		run  func(fixture)
	}{
		{"mappings are aligned and disjoint", mappingsAreDisjoint},
		{"mapping takes memory and unmapping returns it", memoryIsCounted},
		{"bad sizes and addresses are refused", badArguments},
		{"copies move the right bytes", copies},
		{"an event waits for earlier work only", eventsFollowWork},
		{"a stream can wait for another", streamsWait},
		{"waits can be cancelled", waitsEnd},
		{"unmapping does not wait for a busy stream", unmapDoesNotWait},
		{"any goroutine may call", anyGoroutine},
		{"another device's objects are refused", foreignObjects},
		{"closed objects are refused", closedObjects},

		{"bound calls order streams", boundCallsOrder},
		{"timed events span the work between them", eventsTime},

		{"evicting returns memory and keeps addresses", evictKeepsAddresses},
		{"a restore that does not fit can be tried again", restoreRunsOut},
		{"evicting does not wait for a busy stream", evictDoesNotWait},

		{"reservations are disjoint and take no memory", reservationsAreFree},
		{"copies span neighbouring mappings and their aliases", copiesSpan},
		{"memory counts once, and lasts until its last mapping is removed", aliasesShareMemory},
		{"unmapped addresses stay reserved", addressesStayReserved},
		{"evicting a mapping leaves its memory to the others", sharedMemoryStays},
		{"mapping in a reservation does not wait for a busy stream", aliasingDoesNotWait},
		{"any goroutine may alias and unmap", anyGoroutineAliases},
		{"bad reservations and aliases are refused", badAliasing},

		{"host memory is apart from device memory", hostMemoryIsApart},
		{"copies go to, from and within host memory", hostCopies},
		{"copies of host memory do not wait", hostCopiesDoNotWait},

		{"an import is the same memory, and outlasts its owner's mapping", importsShareMemory},
		{"imports are counted one by one, and not as capacity", importsAreApart},
		{"bad exports and imports are refused", badSharing},
		{"an import of an alias outlasts the reuse of its addresses", importsOfAliases},
		{"imports side by side are one range", importsSpan},
		{"bad imports into a reservation are refused", badSpanImports},
		{"a counter orders the streams of two devices", countersOrder},
		{"the CPU can raise a counter", countersYieldToTheCPU},

		{"a graph runs at each launch and not before", graphsReplay},
		{"a stream can join a capture", capturesFork},
		{"a graph can copy host memory", graphsCopyHostMemory},
		{"a graph keeps addresses across an eviction", graphsSurviveEviction},
		{"work outside a capture leaves it whole", capturesSurviveOtherWork},
		{"forbidden calls break a capture", capturesBreak},
		{"bad captures and launches are refused", badCaptures},
	} {
		t.Run(c.name, func(t *testing.T) {
			dev := b.Open(t)
			t.Cleanup(func() { assert.NoError(t, dev.Close()) })
			c.run(fixture{T: t, Device: dev, backend: b, unit: dev.Info().Granularity})
		})
	}
}

type fixture struct {
	*testing.T
	device.Device
	backend Backend
	unit    device.Size
}

func (f fixture) memory(size device.Size) device.Ptr {
	p, err := f.Map(size)
	require.NoError(f, err)
	return p
}

func (f fixture) available() device.Size {
	n, err := f.Available()
	require.NoError(f, err)
	return n
}

// optional returns v as an I, or skips the test.
func optional[I any](f fixture, v any) I {
	i, ok := v.(I)
	if !ok {
		f.Skipf("%T is not a %v", v, reflect.TypeFor[I]())
	}
	return i
}

func (f fixture) stream() device.Stream {
	s, err := f.NewStream()
	require.NoError(f, err)
	f.Cleanup(func() { assert.NoError(f, s.Close()) })
	return s
}

func (f fixture) eventOn(s device.Stream) device.Event {
	e, err := f.NewEvent()
	require.NoError(f, err)
	f.Cleanup(func() { assert.NoError(f, e.Close()) })
	require.NoError(f, e.Record(s))
	return e
}

func (f fixture) hold(s device.Stream) (release func()) {
	release = sync.OnceFunc(f.backend.Hold(f.T, s))
	f.Cleanup(release)
	return release
}

func (f fixture) await(e device.Event) { require.NoError(f, poll.For(time.Minute, e.Done)) }

func (f fixture) stillRunning(e device.Event) {
	require.ErrorIs(f, poll.For(10*time.Millisecond, e.Done), context.DeadlineExceeded)
}

// expect checks the bytes at p, where the device has any.
func (f fixture) expect(s device.Stream, p device.Ptr, want []byte) {
	got := make([]byte, len(want))
	if assert.NoError(f, s.Download(f.Context(), got, p)) && f.Info().HoldsData {
		assert.Equal(f, want, got)
	}
}

func mappingsAreDisjoint(f fixture) {
	sizes := map[device.Ptr]device.Size{}
	for _, units := range []device.Size{1, 3, 1, 10, 2} {
		size := units * f.unit
		p := f.memory(size)
		assert.NotZero(f, p)
		assert.Zero(f, device.Size(p)%f.unit)
		for q, n := range sizes {
			assert.True(f, p.Add(size) <= q || q.Add(n) <= p, "%v overlaps %v", p, q)
		}
		sizes[p] = size
	}
}

func memoryIsCounted(f fixture) {
	before := f.available()
	p := f.memory(64 * f.unit)
	during := f.available()
	assert.LessOrEqual(f, during, before-64*f.unit)
	require.NoError(f, f.Unmap(p))
	assert.GreaterOrEqual(f, f.available(), during+64*f.unit)
}

func badArguments(f fixture) {
	for size, want := range map[device.Size]error{
		0: device.ErrInvalid, -f.unit: device.ErrInvalid, f.unit + 1: device.ErrInvalid, math.MaxInt64: device.ErrInvalid,
		f.Info().Capacity.RoundUp(f.unit) + f.unit: device.ErrOutOfMemory, 1 << 62: device.ErrOutOfMemory,
	} {
		_, err := f.Map(size)
		assert.ErrorIs(f, err, want, "size %d", size)
	}
	p, s := f.memory(f.unit), f.stream()
	assert.ErrorIs(f, f.Unmap(0), device.ErrInvalid)
	assert.ErrorIs(f, f.Unmap(p+512), device.ErrInvalid)
	assert.ErrorIs(f, s.Fill(p, 0, -1), device.ErrInvalid)
	assert.ErrorIs(f, s.Fill(p, 0, f.unit+1), device.ErrInvalid)
	assert.ErrorIs(f, s.Upload(0, []byte{1}), device.ErrInvalid)
	require.NoError(f, f.Unmap(p))
	assert.ErrorIs(f, f.Unmap(p), device.ErrInvalid)
	assert.ErrorIs(f, s.Fill(p, 0, 1), device.ErrInvalid)
	assert.NoError(f, s.Synchronize(f.Context()), "a refused call leaves the stream usable")
}

func copies(f fixture) {
	for _, s := range []device.Stream{f.DefaultStream(), f.stream()} {
		p, q := f.memory(f.unit), f.memory(f.unit)
		last := q.Add(f.unit - 7)
		text := []byte("hello")
		require.NoError(f, s.Upload(p+3, text))
		clear(text)
		require.NoError(f, s.Fill(q, '.', f.unit))
		require.NoError(f, s.Copy(last+1, p+3, 5))
		f.expect(s, last, []byte(".hello."))

		assert.NoError(f, s.Upload(0, nil))
		assert.NoError(f, s.Download(f.Context(), nil, 0))
		assert.NoError(f, s.Copy(0, 0, 0))
		assert.NoError(f, s.Fill(0, 0, 0))
	}
}

func eventsFollowWork(f fixture) {
	s := f.stream()
	fresh, err := f.NewEvent()
	require.NoError(f, err)
	f.await(fresh)
	require.NoError(f, fresh.Close())

	before := f.eventOn(s)
	f.await(before)
	release := f.hold(s)
	after := f.eventOn(s)
	f.stillRunning(after)
	f.await(before)
	f.await(f.eventOn(f.stream()))
	require.NoError(f, before.Record(s))
	f.stillRunning(before)
	release()
	f.await(after)
	f.await(before)
}

func streamsWait(f fixture) {
	producer, consumer, p := f.stream(), f.stream(), f.memory(f.unit)
	require.NoError(f, producer.Fill(p, 0, 128))
	require.NoError(f, consumer.Copy(p+256, p+512, 64)) // a first copy may load code, which waits for the device
	require.NoError(f, consumer.Synchronize(f.Context()))
	release := f.hold(producer)
	require.NoError(f, producer.Fill(p, 7, 64))
	require.NoError(f, consumer.Wait(f.eventOn(producer)))
	require.NoError(f, consumer.Copy(p+64, p, 64))
	f.stillRunning(f.eventOn(consumer))
	release()
	f.expect(consumer, p+64, bytes.Repeat([]byte{7}, 64))
}

func waitsEnd(f fixture) {
	s, p := f.stream(), f.memory(f.unit)
	release := f.hold(s)
	ctx, cancel := context.WithTimeout(f.Context(), 5*time.Millisecond)
	defer cancel()
	assert.ErrorIs(f, s.Synchronize(ctx), context.DeadlineExceeded)
	dst := []byte{9}
	assert.ErrorIs(f, s.Download(ctx, dst, p), context.DeadlineExceeded)
	release()
	assert.NoError(f, s.Synchronize(f.Context()))
	assert.Equal(f, []byte{9}, dst, "a cancelled download writes nothing afterwards")
}

func unmapDoesNotWait(f fixture) {
	s := f.stream()
	release := f.hold(s)
	busy := f.eventOn(s)
	require.NoError(f, f.Unmap(f.memory(f.unit)))
	f.stillRunning(busy)
	release()
	f.await(busy)
}

func anyGoroutine(f fixture) {
	var wg sync.WaitGroup
	for i := range byte(8) {
		s := f.stream()
		wg.Go(func() {
			for range 10 {
				p, err := f.Map(f.unit)
				if !assert.NoError(f, err) {
					return
				}
				assert.NoError(f, s.Fill(p, i, 16))
				f.expect(s, p, bytes.Repeat([]byte{i}, 16))
				assert.NoError(f, f.Unmap(p))
			}
		})
	}
	wg.Wait()
}

func foreignObjects(f fixture) {
	other := f.backend.Open(f.T)
	defer func() { assert.NoError(f, other.Close()) }()
	s := f.stream()
	e := f.eventOn(s)
	assert.Same(f, f.Device, s.Device())
	assert.NotEqual(f, f.DefaultStream().ID(), s.ID())
	assert.ErrorIs(f, e.Record(other.DefaultStream()), device.ErrInvalid)
	assert.ErrorIs(f, e.Record(nil), device.ErrInvalid)
	assert.ErrorIs(f, other.DefaultStream().Wait(e), device.ErrInvalid)
	assert.ErrorIs(f, s.Wait(nil), device.ErrInvalid)
}

func closedObjects(f fixture) {
	s, p := f.stream(), f.memory(f.unit)
	e := f.eventOn(s)
	require.NoError(f, s.Close())
	assert.ErrorIs(f, s.Fill(p, 0, 1), device.ErrClosed)
	assert.ErrorIs(f, e.Record(s), device.ErrClosed)
	require.NoError(f, e.Close())
	_, err := e.Done()
	assert.ErrorIs(f, err, device.ErrClosed)
	assert.ErrorIs(f, f.DefaultStream().Wait(e), device.ErrClosed)
	require.NoError(f, f.DefaultStream().Close())
	assert.NoError(f, f.DefaultStream().Synchronize(f.Context()))

	other := f.backend.Open(f.T)
	require.NoError(f, other.Close())
	assert.NoError(f, other.Close())
	_, err = other.Map(f.unit)
	assert.ErrorIs(f, err, device.ErrClosed)
	_, err = other.NewStream()
	assert.ErrorIs(f, err, device.ErrClosed)
	_, err = other.NewEvent()
	assert.ErrorIs(f, err, device.ErrClosed)
	assert.ErrorIs(f, other.DefaultStream().Synchronize(f.Context()), device.ErrClosed)
}
