package job

import (
	"slices"

	"github.com/segalloc/segalloc/comm"
)

// maxNotices is how many notices are kept for those who follow later.
const maxNotices = 4096

type follower struct {
	group   digest
	members rankSet
	ended   func(comm.PeerError)
	done    chan struct{} // made when ended is called, and closed when it returns
}

type heardNotice struct {
	announcement
	from int
}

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
			j.notify(f, a.Notice)
		}
	}
	for _, r := range members {
		if fate := j.fates[r]; fate == died || fate == unreachable {
			j.notify(f, fate.notice(r))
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

func (f *follower) hears(a heardNotice) bool { return f.group == a.Group && f.members.has(a.from) }

// notify calls ended, unless it has been called. It needs j.mu.
func (j *Job) notify(f *follower, why comm.PeerError) {
	if f.done != nil || j.open.Err() != nil {
		return
	}
	f.done = make(chan struct{})
	j.notifying++
	j.wg.Go(func() {
		f.ended(why)
		j.locked(func() {
			delete(j.followers, f)
			j.notifying--
		})
		close(f.done)
	})
}

// notifyAll tells the followers of a member of its death. It needs j.mu.
func (j *Job) notifyAll(death comm.PeerError) {
	for f := range j.followers {
		if f.members.has(death.Member) {
			j.notify(f, death)
		}
	}
}

// hearNotices returns channels that close as the groups' followers return.
func (j *Job) hearNotices(from int, notices []announcement) (running []chan struct{}) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, notice := range notices {
		a := heardNotice{notice, from}
		if len(j.notices) == maxNotices {
			j.notices = slices.Delete(j.notices, 0, 1)
		}
		j.notices = append(j.notices, a)
		for f := range j.followers {
			if !f.hears(a) {
				continue
			}
			j.notify(f, a.Notice)
			if f.done != nil {
				running = append(running, f.done)
			}
		}
	}
	return running
}
