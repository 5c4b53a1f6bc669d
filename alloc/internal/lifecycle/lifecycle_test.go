package lifecycle

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/lease"
)

var errDriver = errors.New("the driver has failed")

// segmentName is what errors call the segment.
const segmentName = device.Ptr(0x1000)

// watcher notes what it is told. The package calls none of its other methods.
type watcher struct {
	lease.Watcher
	offered, recalled []*lease.Lease
}

func (w *watcher) Offer(l *lease.Lease)  { w.offered = append(w.offered, l) }
func (w *watcher) Recall(l *lease.Lease) { w.recalled = append(w.recalled, l) }

func inServiceState() *State {
	s := new(State)
	s.Serve()
	return s
}

func offer(s *State, name string) (*lease.Lease, *watcher) {
	w := new(watcher)
	l := lease.New(&lease.Holder{Watcher: w, Name: name}, lease.Segment{}, false, s.DropEndedLeases)
	s.Offer(l)
	return l, w
}

func recall(t *testing.T, s *State) {
	require.True(t, s.Withdraw())
	s.Recall()
}

func blockers(s *State) (found wait.Blockers) {
	s.ReportBlockers(segmentName, &found)
	return found
}

func TestEachStepMovesOnFromOnePhaseOnly(t *testing.T) {
	for name, c := range map[string]struct {
		step     func(*State) bool
		from, to phase
	}{
		"Withdraw":              {(*State).Withdraw, inService, announcing},
		"BeginUnmap":            {func(s *State) bool { return s.BeginUnmap(true) == WithAddresses }, recalling, unmapping},
		"EndUnmap":              {func(s *State) bool { return s.EndUnmap(KeepAddresses, nil) }, unmapping, addressOnly},
		"Overtake":              {(*State).ConfirmUnmapped, unmapping, gone},
		"BeginFreeingAddresses": {func(s *State) bool { return s.BeginFreeingAddresses(true) }, addressOnly, freeingAddresses},
	} {
		for from := range gone + 1 {
			s := State{phase: from}
			want := from
			if from == c.from {
				want = c.to
			}
			assert.Equal(t, from == c.from, c.step(&s), "%s from phase %d", name, from)
			assert.Equal(t, want, s.phase, "%s from phase %d", name, from)
		}
	}
}

func TestOnlyClaimedLeasesHoldUpAnUnmap(t *testing.T) {
	s := inServiceState()
	claimed, quick := offer(s, "quick")
	ignored, slow := offer(s, "slow")
	require.Equal(t, []*lease.Lease{claimed}, quick.offered)
	claimed.Claim()
	assert.Equal(t, []*lease.Holder{claimed.Holder()}, slices.Collect(s.Claimants()))

	recall(t, s)
	assert.False(t, s.InService())
	assert.Equal(t, []*lease.Lease{claimed}, quick.recalled)
	assert.Empty(t, slow.recalled)
	assert.False(t, ignored.Claim())
	assert.Equal(t, NotYet, s.BeginUnmap(true))
	assert.Equal(t, wait.Blockers{Holders: []string{"quick"}, Waiting: true}, blockers(s))

	claimed.Release()
	assert.True(t, blockers(s).Waiting, "the unmap has yet to begin")
	assert.Equal(t, WithAddresses, s.BeginUnmap(true))
	assert.Equal(t, wait.Blockers{Waiting: true}, blockers(s))
	assert.True(t, s.EndUnmap(WithAddresses, nil))
	assert.Zero(t, blockers(s))
}

func TestDropOfferSparesClaimsAndOtherWatchers(t *testing.T) {
	s := inServiceState()
	dropped, _ := offer(s, "dropped")
	claimed, _ := offer(s, "claimed")
	other, _ := offer(s, "other")
	claimed.Claim()
	s.DropOffer(dropped.Holder())
	s.DropOffer(claimed.Holder())
	assert.Equal(t, lease.Ended, dropped.State())
	assert.Equal(t, []*lease.Lease{claimed, other}, s.leases)
}

func TestAnAbandonedLeaseIsAFailureUntilItIsDropped(t *testing.T) {
	s := inServiceState()
	l, _ := offer(s, "hung")
	l.Claim()
	l.Abandon()
	recall(t, s)
	assert.False(t, blockers(s).Waiting)
	assert.EqualError(t, blockers(s).Failure, `0x1000 stays mapped, since "hung" could not let go of it`)
	assert.False(t, s.CanUnmap())
	s.DropAbandonedLeases()
	assert.True(t, s.CanUnmap())
}

func TestAFailedUnmapCanBeMadeAgain(t *testing.T) {
	s := inServiceState()
	recall(t, s)
	assert.False(t, s.EndUnmap(s.BeginUnmap(true), errDriver))
	assert.Equal(t, wait.Blockers{Failure: errDriver}, blockers(s))
	assert.True(t, s.EndUnmap(s.BeginUnmap(true), nil))
	assert.Zero(t, blockers(s))
}

func TestAddressesStayWhileAWatcherMayRememberThem(t *testing.T) {
	plain, capturer := new(lease.Holder), new(lease.Holder)
	s := inServiceState()
	s.KeepAddressesFor(plain, false)
	s.KeepAddressesFor(capturer, true)
	s.KeepAddressesFor(capturer, false)
	recall(t, s)
	heedless := *s
	assert.Equal(t, WithAddresses, heedless.BeginUnmap(false))
	require.True(t, s.EndUnmap(s.BeginUnmap(true), nil))
	require.True(t, s.AddressOnly())

	capturer.MarkDestroyed()
	assert.Equal(t, []*lease.Holder{capturer}, s.Capturers())
	assert.False(t, s.BeginFreeingAddresses(true))
	require.True(t, s.BeginFreeingAddresses(false))
	s.EndFreeingAddresses(errDriver)
	plain.MarkDestroyed()
	require.True(t, s.BeginFreeingAddresses(true))
	s.EndFreeingAddresses(nil)
	assert.Equal(t, gone, s.phase)
}

func TestAPausedSegmentKeepsItsAddressesUntilItGoesForGood(t *testing.T) {
	s := inServiceState()
	s.Pause()
	recall(t, s)
	for range 2 {
		require.Equal(t, KeepAddresses, s.BeginUnmap(false))
		require.True(t, s.EndUnmap(KeepAddresses, nil))
		require.Equal(t, evicted, s.phase)
		resumed := *s
		resumed.Serve()
		resumed.Reopen(true)
		assert.True(t, resumed.InService())
		assert.False(t, resumed.Pausing())
		s.Reopen(false)
	}
	s.EndUnmap(s.BeginUnmap(false), nil)
	s.Reopen(true)
	assert.Equal(t, WithAddresses, s.BeginUnmap(false))
}

func TestAnEvictionIsStoppedOnceThereIsNothingToWaitFor(t *testing.T) {
	s := inServiceState()
	l, _ := offer(s, "slow")
	l.Claim()
	s.Pause()
	recall(t, s)
	var first, second wait.Blockers
	s.StopEviction(segmentName, &first)
	assert.Equal(t, []string{"slow"}, first.Holders)
	assert.Equal(t, recalling, s.phase)

	l.Release()
	s.EndUnmap(s.BeginUnmap(true), errDriver)
	s.StopEviction(segmentName, &second)
	assert.Zero(t, second)
	assert.Equal(t, evicted, s.phase)
}
