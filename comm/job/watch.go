package job

import (
	"errors"
	"io"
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
	j.wg.Go(j.reportLosses)
}

// watchFrom watches the first living rank from this one on, and the next when that is gone.
func (j *Job) watchFrom(first int) {
	var suspect bool // a machine has been lost, and no later rank has been reached
	for i := range j.env.Size {
		rank := (first + i) % j.env.Size
		if rank == j.env.Rank || j.gone(rank) {
			continue
		}
		fate, machineLost := j.watch(rank, &suspect)
		if fate == living {
			if j.open.Err() != nil {
				return
			}
			continue
		}
		found := []int{rank}
		if machineLost {
			found, suspect = j.machineOf(rank), true
		}
		if !j.drain(j.open) { // a leave message may be waiting
			return
		}
		j.locked(func() {
			for _, r := range found {
				if j.record(r, fate) {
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

// watch returns the rank's fate when its port is closed or its machine is lost.
// It returns living if this rank closes first, or hears of the fate from another.
//
// A stopped process with a full backlog does not answer a dial either. So unanswered dials
// count only while suspect: this rank's watchers may have been on the machine that was lost.
func (j *Job) watch(rank int, suspect *bool) (f fate, machineLost bool) {
	var pause time.Duration
	var hungUp bool // the rank's kernel has closed the last connection
	for unansweredWatches, unanswered := 0, 0; !j.gone(rank) && sleep(j.open, pause); {
		c, err := j.dial(j.open, j.peers[rank])
		switch {
		case err != nil && hungUp: // its address may have gone with it, as a container's does
			return died, false
		case errors.Is(err, syscall.ECONNREFUSED) && !*suspect && unanswered == 0:
			return died, false
		case errors.Is(err, syscall.ECONNREFUSED):
			// The rank may have regrouped while it was out of reach, so its end must not count as proof. See majority.go.
			return unreachable, false
		case errors.Is(err, syscall.EHOSTUNREACH):
			return unreachable, false
		case err != nil:
			if os.IsTimeout(err) || errors.Is(err, syscall.ENETUNREACH) {
				unanswered++
			}
			if *suspect && unanswered >= int(lostAfter/stallLimit) {
				return unreachable, true
			}
			pause = backoff
			continue
		}
		*suspect, unanswered = false, 0
		r, answered, err := j.hold(c, rank)
		if r.FoundUnreachable || timedOut(err) {
			return unreachable, !r.FoundUnreachable
		}
		hungUp = answered && errors.Is(err, io.EOF)
		if answered {
			unansweredWatches = 0
		} else if j.open.Err() == nil {
			unansweredWatches++
		}
		if unansweredWatches == 5 { // another program has the port now
			return died, false
		}
		pause = time.Duration(unansweredWatches) * backoff / 4
	}
	return living, false
}

// hold keeps a connection to rank open until it ends, and returns why it ended.
func (j *Job) hold(c net.Conn, rank int) (r receipt, answered bool, err error) {
	defer closeWith(j.open, c)()
	if err := j.post(c, rank, message{Kind: msgWatch}, nil); err != nil {
		return r, false, err
	}
	if r, err = readFrame[receipt](c, maxHello); err != nil {
		return r, false, err
	}
	if !r.FoundUnreachable {
		_, err = c.Read(make([]byte, 1))
	}
	return r, true, err
}

// timedOut reports whether keep-alive has ended a connection. Keep-alive gives the
// last error that a router or a firewall sent, if one did, and that can be a refusal.
func timedOut(err error) bool {
	errno, _ := errors.AsType[syscall.Errno](err)
	return slices.Contains([]syscall.Errno{syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.EHOSTDOWN, syscall.ENETUNREACH, syscall.ECONNREFUSED}, errno)
}

// reportLosses tells everyone of the ranks that this rank finds gone.
func (j *Job) reportLosses() {
	for j.await(j.open, func() bool { return j.untold != nil }) {
		var by [unreachable + 1][]int
		j.locked(func() {
			for _, r := range j.untold {
				by[j.fates[r]] = append(by[j.fates[r]], r)
			}
			j.untold = nil
		})
		msg := message{Kind: msgDied, Ranks: setOf(by[died]), Lost: setOf(by[unreachable])}
		// The next death is not kept waiting by a rank that is slow to answer.
		j.wg.Go(func() { j.tell(j.open, j.everyone(), msg, nil) })
		sleep(j.open, time.Duration(j.env.Size)*20*time.Microsecond) // so that deaths close together share a message
	}
}
