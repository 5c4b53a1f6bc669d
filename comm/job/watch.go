package job

import (
	"errors"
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
	for i := range j.env.Size {
		rank := (first + i) % j.env.Size
		if rank == j.env.Rank {
			continue
		}
		j.watch(rank)
		if j.gone(rank) {
			continue
		}
		if !j.drain(j.open) { // its farewell may be waiting
			return
		}
		j.locked(func() {
			if j.record(rank, died) {
				j.untold = append(j.untold, rank)
			}
		})
	}
}

// watch returns when the rank's port is closed, its machine is lost, or this rank closes.
func (j *Job) watch(rank int) {
	var pause time.Duration
	for rebuffs := 0; rebuffs < 5 && !j.gone(rank) && sleep(j.open, pause); {
		c, err := dial(j.open, j.peers[rank])
		if errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.EHOSTUNREACH) {
			return
		} else if err != nil { // a stopped process with a full backlog does not answer either
			pause = backoff
			continue
		}
		hangUp := closeWith(j.open, c)
		if err = j.post(c, rank, note{Kind: watching}, nil); err == nil {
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
			return
		}
		pause = time.Duration(rebuffs) * backoff / 4
	}
}

// spread tells everyone of the deaths that this rank finds.
func (j *Job) spread() {
	for j.await(j.open, func() bool { return j.untold != nil }) {
		var dead []int
		j.locked(func() { dead, j.untold = j.untold, nil })
		n := note{Kind: mourning, Ranks: setOf(dead)}
		// The next death is not kept waiting by a rank that is slow to answer.
		j.wg.Go(func() { j.tell(j.open, j.everyone(), n, nil) })
		sleep(j.open, time.Duration(j.env.Size)*20*time.Microsecond) // deaths come in heaps
	}
}
