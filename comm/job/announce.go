package job

import (
	"context"
	"maps"
	"slices"

	"github.com/segalloc/segalloc/comm"
)

const maxReason = 1024

// announcement is the notice of a group's end.
type announcement struct {
	Group  digest
	Notice comm.PeerError
}

// delivery is an announcement of this rank that is on its way. Job.mu guards it.
type delivery struct {
	announcement
	untold map[int]bool // the members that have not acknowledged it
}

// Announce hands notice to the other members' followers of group, with its reason cut to 1 KiB.
// It returns once each member's ended has returned or the member has ended, or when ctx ends.
// Otherwise it returns after 3.3 seconds, when every lease that covers this rank has run out;
// a member then gets no new lease until the notice has reached it.
//
// After [Job.Close], it still tries to tell the members, for as long.
// With bad arguments it does nothing.
func (j *Job) Announce(ctx context.Context, group string, members []int, notice comm.PeerError) {
	members, err := j.sorted(members)
	if err != nil {
		return
	}
	notice.Reason = notice.Reason[:min(len(notice.Reason), maxReason)]
	d := &delivery{announcement: announcement{digestOf(group), notice}, untold: map[int]bool{}}
	for _, r := range members {
		if r != j.env.Rank {
			d.untold[r] = true
		}
	}
	delivered, open := j.startDelivery(d, members)

	// The wait starts only now, when no new promise covers the members.
	ctx, cancel := context.WithTimeout(ctx, announceLimit)
	defer cancel()
	if !open {
		j.fanOut(members, func(to int) { j.sendUntilAnswered(ctx, to, d.message(), nil) })
		return
	}
	select {
	case <-delivered:
	case <-ctx.Done():
	}
	var mayHoldLease bool
	j.locked(func() {
		mayHoldLease = slices.ContainsFunc(members, func(r int) bool { return d.untold[r] && !j.fates[r].ended() })
	})
	if mayHoldLease {
		<-ctx.Done()
	}
}

func (d *delivery) message() message {
	return message{Kind: msgAnnounce, Notices: []announcement{d.announcement}}
}

// startDelivery sends d in the background, unless the job is closed. The channel
// is closed when each member has acknowledged it or is gone, or the job closes.
func (j *Job) startDelivery(d *delivery, members []int) (delivered <-chan struct{}, open bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.open.Err() != nil {
		return nil, false
	}
	j.deliveries[d] = struct{}{}
	done := make(chan struct{})
	j.wg.Go(func() {
		defer close(done)
		j.fanOut(members, func(to int) { j.deliver(d, to) })
		j.locked(func() {
			if j.open.Err() == nil { // otherwise the leave message takes the notice along
				delete(j.deliveries, d)
			}
		})
	})
	return done, true
}

func (j *Job) deliver(d *delivery, to int) {
	for !j.gone(to) {
		if _, answered := j.sendUntilAnswered(j.open, to, d.message(), nil); answered {
			j.locked(func() { delete(d.untold, to) })
			return
		}
		if !sleep(j.open, backoff) {
			return
		}
	}
}

// uninformed returns the ranks that may lack a notice from this rank, which
// its promises therefore exclude. No notice is sent to an unreachable rank. It needs j.mu.
func (j *Job) uninformed() rankSet {
	var ranks []int
	for d := range j.deliveries {
		ranks = slices.AppendSeq(ranks, maps.Keys(d.untold))
	}
	return setOf(append(ranks, j.lost...))
}

// leaveMessage returns the message by which this rank leaves. It carries the notices that the
// receiver has not acknowledged, since the receiver's leases do without a rank that has left.
func (j *Job) leaveMessage(to int) message {
	j.mu.Lock()
	defer j.mu.Unlock()
	msg := message{Kind: msgLeave}
	for f := range j.followers {
		msg.Following = msg.Following || f.done == nil && f.members.has(to)
	}
	for d := range j.deliveries {
		if d.untold[to] {
			msg.Notices = append(msg.Notices, d.announcement)
		}
	}
	return msg
}
