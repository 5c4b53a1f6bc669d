package fence

import (
	"sync"

	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/device"
)

// A transient stream is another library's, which may destroy it or capture it without notice. To record an event on it is safe only
// during a call in which that library has named it. At any other time the stream is out of reach, and only a wait for the whole device can tell that it has finished.

// NewTransientTimeline returns the timeline of a transient stream.
func NewTransientTimeline(stream device.Stream, deviceWaits *DeviceWaits) *Timeline {
	t := NewTimeline(stream)
	t.transient.Store(true)
	t.deviceWaits = deviceWaits
	return t
}

// Transient reports whether the stream may be destroyed without notice.
func (t *Timeline) Transient() bool { return t.transient.Load() }

// SetTransient changes that for a timeline from NewTransientTimeline, and does nothing to any other.
func (t *Timeline) SetTransient(transient bool) {
	t.recording.Lock() // Another goroutine's record must have left the driver before the stream can be destroyed.
	defer t.recording.Unlock()
	t.transient.Store(transient && t.deviceWaits != nil)
}

// BeginCall lets events be recorded on a transient stream until EndCall.
func (t *Timeline) BeginCall() { t.calls.Add(1) }

// EndCall undoes one BeginCall. It first records an event if one is wanted.
func (t *Timeline) EndCall() {
	if t.eventWanted.Load() {
		t.Now().Cover()
	}
	if t.calls.Add(-1) == 0 {
		t.recording.Lock() // The reason is the same as in SetTransient.
		defer t.recording.Unlock()
	}
}

// WantEvent has the next EndCall record an event.
func (t *Timeline) WantEvent() { t.eventWanted.Store(true) }

// AwaitsCall reports whether an event is wanted that cannot be recorded before the stream is named again.
func (t *Timeline) AwaitsCall() bool { return t.outOfReach() && t.eventWanted.Load() }

// outOfReach reports whether the stream must not be touched now.
func (t *Timeline) outOfReach() bool { return t.transient.Load() && t.calls.Load() == 0 }

// DeviceWaits makes the waits for a whole device. Such a wait breaks every capture
// on the device, so it is a last resort, and none begins during a capture that is known.
type DeviceWaits struct {
	Device device.Interop

	mu       sync.Mutex // It is taken before a timeline's locks, and after the allocator's.
	captures int
	running  int
	finished int
}

// AddCaptures counts captures that begin, or with a negative number, that end.
func (d *DeviceWaits) AddCaptures(n int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.captures += n
}

// Poll records in found whether a wait is under way.
func (d *DeviceWaits) Poll(found *wait.Blockers) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.running > 0 {
		found.AddHolder("a wait for the whole device")
	}
}

// Finished returns how many waits have finished.
func (d *DeviceWaits) Finished() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.finished
}

// AnySince reports whether a wait has been under way at any time since Finished returned this count.
func (d *DeviceWaits) AnySince(finished int) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.running > 0 || d.finished != finished
}

// Cover begins one wait, on another goroutine, that stands for an event on each of the timelines that is out of reach.
func (d *DeviceWaits) Cover(timelines ...*Timeline) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.captures > 0 {
		return
	}
	event, needed := &deviceEvent{done: make(chan struct{})}, false
	for _, t := range timelines {
		needed = t.coverWith(event) || needed
	}
	if needed {
		d.begin(event)
	}
}

// Begin begins a wait on another goroutine, and returns a function that polls it. During a capture it returns nil.
func (d *DeviceWaits) Begin() (done func() (bool, error)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.captures > 0 {
		return nil
	}
	event := &deviceEvent{done: make(chan struct{})}
	d.begin(event)
	return event.Done
}

// begin needs d.mu.
func (d *DeviceWaits) begin(event *deviceEvent) {
	d.running++
	go func() {
		event.err = d.Device.Synchronize()
		close(event.done)
		d.mu.Lock()
		defer d.mu.Unlock()
		d.running--
		d.finished++
	}()
}

// coverWith ends the current epoch with a wait that is about to begin. It reports false if the timeline has no use for one.
func (t *Timeline) coverWith(event *deviceEvent) bool {
	if !t.outOfReach() || t.Ended() || !t.recording.TryLock() {
		return false
	}
	defer t.recording.Unlock()
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, r := range t.inFlight {
		if earlier, ok := r.event.(*deviceEvent); ok && earlier.isRunning() {
			return false // Each wait takes a thread, and a hung device must not take them all.
		}
	}
	next := t.endEpoch()
	t.inFlight = append(t.inFlight, recorded{next - 1, event})
	t.covered.Store(next)
	return true
}

// deviceEvent is a wait for the whole device, in the place of an event.
type deviceEvent struct {
	done chan struct{}
	err  error
}

func (e *deviceEvent) isRunning() bool {
	select {
	case <-e.done:
		return false
	default:
		return true
	}
}

func (e *deviceEvent) Done() (bool, error) {
	if e.isRunning() {
		return false, nil
	}
	return e.err == nil, e.err
}
