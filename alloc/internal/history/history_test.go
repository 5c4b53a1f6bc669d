package history

import (
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc/internal/label"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// The events are numbered as they are made, so the model is the list of those that were recorded or kept.
func TestTheHistoryIsTheLatestEventsInOrder(t *testing.T) {
	for _, capacity := range []int{1, 7, entriesPerPage, 1000} {
		random := rand.New(rand.NewPCG(1, 2))
		r := NewRecorder(3)
		logs := []*Log{new(r.NewLog("a", nil)), new(r.NewLog("b", &trace.Recorded{PoolID: trace.PoolID{1, 2}}))}
		r.Restart(capacity, slices.Values(logs))
		var all []trace.Event
		var seq uint64
		expect := func(e trace.Event) {
			seq++
			e.Seq = seq
			e.Device = 3
			all = append(all, e)
		}
		for step := range 6000 {
			l, addr := logs[random.IntN(2)], device.Ptr(step)
			switch n := random.IntN(1000); {
			case n == 0:
				r.Restart(capacity, slices.Values(logs))
				all = nil
			case n < 3:
				l.Close()
			case n < 50:
				r.Stamp(&trace.Event{Action: trace.SegmentFree}) // It takes a number, and is not kept.
				seq++
			case n < 100:
				r.Keep(&trace.Event{Action: trace.SegmentAlloc, Addr: addr})
				expect(trace.Event{Action: trace.SegmentAlloc, Addr: addr})
			default:
				e := Entry{First: trace.FreeRequested, Last: trace.FreeRequested + trace.Action(n%2), Stream: 5, Addr: addr, Size: 9}
				for action := e.First; action <= e.Last; action++ {
					expect(trace.Event{Action: action, Stream: 5, Addr: addr, Size: 9, Pool: l.origin.pool, Recorded: l.origin.recorded})
				}
				l.Record(&e)
			}
			if step%97 > 0 {
				continue
			}
			got, _ := r.Trace(slices.Values(logs))
			dropped := max(len(all)-capacity, 0)
			require.EqualValues(t, dropped, got.Dropped)
			require.True(t, slices.Equal(all[dropped:], withoutTimes(got.Events)), "step %d with room for %d", step, capacity)
		}
	}
}

func withoutTimes(events []trace.Event) []trace.Event {
	for i := range events {
		events[i].UnixMicro = 0
	}
	return events
}

func TestAFullHistoryMakesNoGarbage(t *testing.T) {
	r := NewRecorder(0)
	l := r.NewLog("", nil)
	r.Restart(1000, slices.Values([]*Log{&l}))
	// The count includes the Go runtime's own rare allocations, which only an average of many runs leaves out.
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		for range 10_000 {
			l.Record(&Entry{First: trace.Alloc, Last: trace.Alloc})
		}
	}))
}

func TestTheRecorderIsOnOnlyWhileSomebodyListens(t *testing.T) {
	r := NewRecorder(0)
	noLogs := slices.Values([]*Log(nil))
	assert.False(t, r.On())
	r.Restart(10, noLogs)
	cancel := r.Subscribe(func(trace.Event) {})
	assert.Equal(t, 10, r.Capacity())
	r.Restart(0, noLogs)
	_, kept := r.Trace(noLogs)
	assert.False(t, kept)
	assert.True(t, r.On())
	cancel()
	assert.False(t, r.On())
}

func TestSubscribersGetTheirActionsAndOtherEventsTakeNoNumber(t *testing.T) {
	for _, wanted := range []trace.Action{trace.FreeRequested, trace.FreeCompleted} {
		r := NewRecorder(0)
		l := r.NewLog("pool", nil)
		var got []trace.Event
		r.Subscribe(func(e trace.Event) { got = append(got, e) }, wanted)
		assert.False(t, r.Announce(&trace.Event{Action: trace.OOM}))
		for _, name := range []string{"a", "b"} {
			l.Record(&Entry{First: trace.Alloc, Last: trace.Alloc})
			l.Record(&Entry{First: trace.FreeRequested, Last: trace.FreeCompleted, Label: new(label.Table).Intern(name)})
		}
		var outbox Outbox
		l.TakeOutbox(&outbox)
		assert.False(t, l.HasOutbox())
		for range 2 { // These must not overwrite the entries that have been taken.
			l.Record(&Entry{First: wanted, Last: wanted})
		}
		require.Empty(t, got)
		outbox.Publish()
		want := []trace.Event{{Seq: 1, Action: wanted, Pool: "pool", Label: "a"}, {Seq: 2, Action: wanted, Pool: "pool", Label: "b"}}
		assert.Equal(t, want, withoutTimes(got))
	}
}

func TestAnEventThatIsKeptAndAnnouncedHasOneNumber(t *testing.T) {
	r := NewRecorder(0)
	r.Restart(10, slices.Values([]*Log(nil)))
	r.Subscribe(func(trace.Event) {})
	e := trace.Event{Action: trace.OOM}
	r.Keep(&e)
	assert.True(t, r.Announce(&e))
	assert.EqualValues(t, 1, e.Seq)
}

func TestLaterSubscribersAreToldEvenIfOnePanics(t *testing.T) {
	r := NewRecorder(0)
	var told []string
	r.Subscribe(func(trace.Event) { told = append(told, "first") })
	r.Subscribe(func(trace.Event) { panic("a bug of the program's") })
	r.Subscribe(func(trace.Event) { told = append(told, "last") })
	assert.Panics(t, func() { r.Publish(&trace.Event{Action: trace.OOM}) })
	assert.Equal(t, []string{"first", "last"}, told)
}

func TestEveryEventOfAnOutboxIsDeliveredEvenIfASubscriberPanics(t *testing.T) {
	r := NewRecorder(0)
	l := r.NewLog("", nil)
	var got []uint64
	r.Subscribe(func(e trace.Event) {
		got = append(got, e.Seq)
		panic("a bug of the program's")
	})
	for range 3 {
		l.Record(&Entry{First: trace.FreeRequested, Last: trace.FreeCompleted})
	}
	var outbox Outbox
	l.TakeOutbox(&outbox)
	assert.Panics(t, outbox.Publish)
	assert.Equal(t, []uint64{1, 2, 3, 4, 5, 6}, got)
}

func TestTimesFallOnlyWhenTheClockIsSetBack(t *testing.T) {
	at := func(times ...int64) (events []trace.Event) {
		for _, unixMicro := range times {
			events = append(events, trace.Event{UnixMicro: unixMicro})
		}
		return events
	}
	events := at(9_000_005, 9_000_004, 9_000_003, 9_000_007, 100, 101)
	alignTimes(events)
	assert.Equal(t, at(9_000_005, 9_000_005, 9_000_005, 9_000_007, 100, 101), events)
}

func TestTheClockFollowsAChangeOfTheSystemsTimeWithinASecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newClock()
		assert.Equal(t, time.Now().UnixMicro(), c.unixMicro())
		c.offset.Add(int64(time.Hour)) // The clock is now ahead, as if the system's time had been set back.
		time.Sleep(999 * time.Millisecond)
		assert.Equal(t, time.Now().Add(time.Hour).UnixMicro(), c.unixMicro())
		time.Sleep(time.Millisecond)
		assert.Equal(t, time.Now().UnixMicro(), c.unixMicro())
	})
}
