package history

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/internal/lease"
	"github.com/segalloc/segalloc/trace"
)

var noLogs = slices.Values([]*Log(nil))

func leaseOf(holder string) *lease.Lease {
	return lease.New(&lease.Holder{Name: holder}, lease.Segment{ID: 1, Addr: 4096, Size: 512}, false, nil)
}

func TestEndedRegistrationsAreBoundedAndTheirLossShows(t *testing.T) {
	r, l := NewRecorder(0), leaseOf("a")
	r.Restart(10, noLogs)
	r.Registered(l)
	r.Keep(&trace.Event{Action: trace.Snapshot})
	r.Deregistered(l)
	for range leastEnded {
		r.Registered(l)
		r.Deregistered(l)
	}
	r.Registered(l)
	r.Keep(&trace.Event{Action: trace.Snapshot})

	got, _ := r.Trace(noLogs)
	assert.Len(t, got.Registrations, leastEnded+1)
	_, known := got.Holders(4096, 1, 1)
	assert.False(t, known)
	names, known := got.Holders(4096, 1, 2)
	assert.True(t, known)
	assert.Equal(t, []string{"a"}, names)
}

func TestWithoutAHistoryARegistrationLeavesNothing(t *testing.T) {
	r, l := NewRecorder(0), leaseOf("a")
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		r.Registered(l)
		r.Deregistered(l)
	}))
	assert.Empty(t, r.inForce)
}

func BenchmarkRegistrationWithoutAHistory(b *testing.B) {
	r, l := NewRecorder(0), leaseOf("a")
	for b.Loop() {
		r.Registered(l)
		r.Deregistered(l)
	}
}
