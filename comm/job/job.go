package job

import (
	"context"
	"net"
	"slices"
	"sync"

	"github.com/segalloc/segalloc/comm"
)

// fate is what has become of a rank. Once it is not living, it never changes.
type fate uint8

const (
	living fate = iota
	left
	died
)

// Job is one process's membership of a job. It is safe from any goroutine.
type Job struct {
	env   Env
	key   []byte                                          // signs passes
	peers []string                                        // addresses, by rank
	dial  func(context.Context, string) (net.Conn, error) // reaches a peer

	open, alive     context.Context // end as Close begins, and once the others have been told
	shut, disappear context.CancelFunc
	closing         sync.Once
	wg              sync.WaitGroup

	mu        sync.Mutex
	changed   chan struct{} // closed and replaced on each change to a fate or a meeting
	fates     []fate
	untold    []int // deaths that this rank has found and not yet spread
	callers   map[*caller]struct{}
	admitted  uint64
	meetings  map[meetingID]*meeting
	series    map[digest]series
	followers map[*follower]struct{}
	notices   []announcement
}

var _ comm.Link = (*Job)(nil)

func newJob(env Env) *Job {
	j := &Job{
		env: env, dial: dial, changed: make(chan struct{}), fates: make([]fate, env.Size),
		callers: map[*caller]struct{}{}, followers: map[*follower]struct{}{},
		meetings: map[meetingID]*meeting{}, series: map[digest]series{},
	}
	j.alive, j.disappear = context.WithCancel(context.Background())
	j.open, j.shut = context.WithCancel(j.alive)
	return j
}

// Env returns what the job was joined with.
func (j *Job) Env() Env { return j.env }

// Rank returns this process's rank.
func (j *Job) Rank() int { return j.env.Rank }

// Size returns how many ranks the job began with.
func (j *Job) Size() int { return j.env.Size }

// Close leaves the job. A process that exits without it has died, as the others see it.
// Calls in progress end, a Meet with [ErrClosed]. Close waits for callbacks
// of Follow that are running, so they must not call it. Closing again does nothing.
func (j *Job) Close() error {
	j.closing.Do(func() {
		j.mu.Lock()
		j.shut()
		j.mu.Unlock()
		j.tell(j.alive, j.everyone(), message{Kind: msgLeave}, nil)
		j.halt()
	})
	return nil
}

// halt ends every goroutine and connection, without a word to the others.
func (j *Job) halt() {
	j.disappear()
	j.wg.Wait()
}

func (j *Job) everyone() []int {
	ranks := make([]int, j.env.Size)
	for r := range ranks {
		ranks[r] = r
	}
	return ranks
}

// sorted checks a list of members, and returns a sorted copy.
func (j *Job) sorted(members []int) ([]int, error) {
	members = slices.Sorted(slices.Values(members))
	for i, r := range members {
		if r < 0 || r >= j.env.Size {
			return nil, invalid("member %d is outside a job of %d", r, j.env.Size)
		}
		if i > 0 && r == members[i-1] {
			return nil, invalid("member %d is listed twice", r)
		}
	}
	if !slices.Contains(members, j.env.Rank) {
		return nil, invalid("the members do not include the caller, rank %d", j.env.Rank)
	}
	return members, nil
}

// whileOpen returns a context that also ends when Close begins.
func (j *Job) whileOpen(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(j.open, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}

// wake has every await look again. It needs j.mu.
func (j *Job) wake() {
	close(j.changed)
	j.changed = make(chan struct{})
}

// await reports whether ready, which runs under j.mu, came true before ctx ended.
func (j *Job) await(ctx context.Context, ready func() bool) bool {
	for {
		j.mu.Lock()
		ok, changed := ready(), j.changed
		j.mu.Unlock()
		if ok || ctx.Err() != nil {
			return ok
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

func (j *Job) locked(f func()) {
	j.mu.Lock()
	defer j.mu.Unlock()
	f()
}

func (j *Job) gone(rank int) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.fates[rank] != living
}

func (j *Job) hasLeft(rank int) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.fates[rank] == left
}

// record sets down that a rank is gone, and reports whether that is news. It needs j.mu.
func (j *Job) record(rank int, f fate) bool {
	if rank >= j.env.Size || rank == j.env.Rank || j.fates[rank] != living {
		return false
	}
	j.fates[rank] = f
	if f == died {
		for fol := range j.followers {
			if fol.members.has(rank) {
				j.fire(fol, deathOf(rank))
			}
		}
	}
	j.wake()
	return true
}
