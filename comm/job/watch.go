package job

import (
	"errors"
	"net"
	"os"
	"slices"
	"syscall"
	"time"
)

// startWatching watches the next eight ranks, and a few that are likely to be on other machines.
func (j *Job) startWatching() {
	for offset := 1; offset < j.env.Size; {
		from := j.env.Rank + offset
		j.wg.Go(func() { j.watchFrom(from) })
		if offset < 8 {
			offset++
		} else {
			offset *= 4
		}
	}
	j.wg.Go(j.spread)
}

// watchFrom watches the first living rank from this one on, and the next when that is gone.
func (j *Job) watchFrom(first int) {
	var suspect bool // a machine has been lost, and no later rank has been reached
	for i := range j.env.Size {
		rank := (first + i) % j.env.Size
		if rank == j.env.Rank || j.gone(rank) {
			continue
		}
		dead := []int{rank}
		if j.watch(rank, &suspect) {
			dead, suspect = j.machineOf(rank), true
		} else if j.gone(rank) {
			continue
		}
		if !j.drain(j.open) { // a farewell may be waiting
			return
		}
		j.locked(func() {
			for _, r := range dead {
				if j.record(r, died) {
					j.untold = append(j.untold, r)
				}
			}
		})
	}
}

// machineOf returns the ranks at this one's IP address.
func (j *Job) machineOf(rank int) []int {
	hostOf := func(r int) string {
		host, _, _ := net.SplitHostPort(j.peers[r])
		return host
	}
	if hostOf(rank) == hostOf(j.env.Rank) {
		return []int{rank}
	}
	return slices.DeleteFunc(j.everyone(), func(r int) bool { return hostOf(r) != hostOf(rank) })
}

// watch returns when the rank's port is closed or this rank closes, or when its machine is lost.
//
// A stopped process with a full backlog does not answer a dial either. So unanswered dials
// count only while suspect: this rank's watchers may have been on the machine that was lost.
func (j *Job) watch(rank int, suspect *bool) (lost bool) {
	var pause time.Duration
	for rebuffs, unanswered := 0, 0; rebuffs < 5 && !j.gone(rank) && sleep(j.open, pause); {
		c, err := j.dial(j.open, j.peers[rank])
		if errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.EHOSTUNREACH) {
			return false
		} else if err != nil {
			if *suspect && (os.IsTimeout(err) || errors.Is(err, syscall.ENETUNREACH)) {
				if unanswered++; unanswered == 5 { // as long as keep-alive takes
					return true
				}
			}
			pause = backoff
			continue
		}
		*suspect = false
		hangUp := closeWith(j.open, c)
		if err = j.post(c, rank, message{Kind: msgWatch}, nil); err == nil {
			_, err = readFrame[receipt](c, maxHello)
		}
		if err == nil {
			rebuffs = 0
			_, err = c.Read(make([]byte, 1))
		} else {
			rebuffs++ // another program may have the port now
		}
		hangUp()
		// Keep-alive ends with the last routing error that it met, if it met one.
		if errors.Is(err, syscall.ETIMEDOUT) || errors.Is(err, syscall.EHOSTUNREACH) || errors.Is(err, syscall.ENETUNREACH) {
			return true
		}
		pause = time.Duration(rebuffs) * backoff / 4
	}
	return false
}

// spread tells everyone of the deaths that this rank finds.
func (j *Job) spread() {
	for j.await(j.open, func() bool { return j.untold != nil }) {
		var dead []int
		j.locked(func() { dead, j.untold = j.untold, nil })
		msg := message{Kind: msgDied, Ranks: setOf(dead)}
		// The next death is not kept waiting by a rank that is slow to answer.
		j.wg.Go(func() { j.tell(j.open, j.everyone(), msg, nil) })
		sleep(j.open, time.Duration(j.env.Size)*20*time.Microsecond) // deaths come in heaps
	}
}
