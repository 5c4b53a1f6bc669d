package job

import (
	"context"
	"slices"

	"github.com/segalloc/segalloc/comm"
)

const (
	maxNotices = 4096 // kept for those who follow later
	maxReason  = 1024
)

type follower struct {
	group   digest
	members rankSet
	ended   func(comm.PeerError)
	done    chan struct{} // made when ended is called, and closed when it returns
}

type announcement struct {
	group  digest
	from   int
	notice comm.PeerError
}

func deathOf(rank int) comm.PeerError { return comm.PeerError{Member: rank, Died: true, Fault: true} }

// Follow has ended called, at most once and in a goroutine of its own, when another
// member dies or announces the end of group, even if it did so earlier. Of earlier
// announcements, the latest 4,096 are remembered. With bad arguments it does nothing.
//
// Stop does not wait for a call that has begun.
func (j *Job) Follow(group string, members []int, ended func(comm.PeerError)) (stop func()) {
	members, err := j.sorted(members)
	if err != nil || ended == nil {
		return func() {}
	}
	f := &follower{group: digestOf(group), members: setOf(members), ended: ended}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.followers[f] = struct{}{}
	for _, a := range j.notices {
		if f.hears(a) {
			j.fire(f, a.notice)
		}
	}
	for _, r := range members {
		if j.fates[r] == died {
			j.fire(f, deathOf(r))
		}
	}
	return func() {
		j.locked(func() {
			if f.done == nil {
				delete(j.followers, f)
			}
		})
	}
}

func (f *follower) hears(a announcement) bool { return f.group == a.group && f.members.has(a.from) }

// fire calls ended, unless it has been called. It needs j.mu.
func (j *Job) fire(f *follower, why comm.PeerError) {
	if f.done != nil || j.open.Err() != nil {
		return
	}
	f.done = make(chan struct{})
	j.wg.Go(func() {
		f.ended(why)
		j.locked(func() { delete(j.followers, f) })
		close(f.done)
	})
}

// Announce hands notice to the other members' followers of group, with its reason cut
// to 1 KiB. It returns once each one's ended has returned or it is gone, or when ctx
// ends. With bad arguments it does nothing.
func (j *Job) Announce(ctx context.Context, group string, members []int, notice comm.PeerError) {
	members, err := j.sorted(members)
	if err != nil || j.open.Err() != nil {
		return
	}
	ctx, cancel := j.whileOpen(ctx)
	defer cancel()
	notice.Reason = notice.Reason[:min(len(notice.Reason), maxReason)]
	msg := message{Kind: msgAnnounce, Group: digestOf(group), Notice: &notice}
	j.fanOut(members, func(to int) { j.insist(ctx, to, msg, nil) })
}

// hearNotice returns channels that close as the group's followers return.
func (j *Job) hearNotice(from int, msg message) (running []chan struct{}) {
	if msg.Notice == nil {
		return nil
	}
	a := announcement{group: msg.Group, from: from, notice: *msg.Notice}
	j.mu.Lock()
	defer j.mu.Unlock()
	if len(j.notices) == maxNotices {
		j.notices = slices.Delete(j.notices, 0, 1)
	}
	j.notices = append(j.notices, a)
	for f := range j.followers {
		if f.hears(a) {
			if j.fire(f, a.notice); f.done != nil {
				running = append(running, f.done)
			}
		}
	}
	return running
}
