package job

import (
	"context"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/ranklist"
)

// Job is one process's membership of a job. It is safe from any goroutine.
type Job struct {
	env     Env
	key     []byte                                          // signs tokens
	peers   []string                                        // addresses, by rank
	dial    func(context.Context, string) (net.Conn, error) // reaches a peer
	started time.Time

	listenAt       string       // the host at which this rank listens, or empty for all interfaces
	masterListener net.Listener // rank 0's port for joining, if Form has opened it

	silenceLimit time.Duration // how long a member may keep a lease from being renewed
	leaveLimit   time.Duration // how long Close may take to tell the others, or 0 for no limit

	open, alive             context.Context // end as Close begins, and once the others have been told
	cancelOpen, cancelAlive context.CancelFunc
	closing                 sync.Once
	wg                      sync.WaitGroup

	mu         sync.Mutex
	changed    chan struct{} // closed and replaced on each change to a fate or a meeting
	fates      []fate
	lost       []int         // the ranks that are unreachable
	lastLoss   time.Duration // when the latest of them was recorded, by clock
	untold     []int         // ranks that this rank has found gone, and has yet to tell the others of
	inbound    map[*inbound]struct{}
	admitted   uint64
	meetings   map[meetingID]*meeting
	series     map[digest]series
	followers  map[*follower]struct{}
	notifying  int // followers whose callback has been started and has not returned
	notices    []heardNotice
	deliveries map[*delivery]struct{}
	leases     leases
}

var _ comm.Link = (*Job)(nil)

func newJob(env Env) *Job {
	j := &Job{
		env: env, dial: dial, changed: make(chan struct{}), fates: make([]fate, env.Size),
		inbound: map[*inbound]struct{}{}, followers: map[*follower]struct{}{},
		meetings: map[meetingID]*meeting{}, series: map[digest]series{},
		deliveries: map[*delivery]struct{}{}, leases: newLeases(env.Size),
		started: time.Now(), silenceLimit: lostAfter,
	}
	_, _, j.listenAt = env.route()
	j.alive, j.cancelAlive = context.WithCancel(context.Background())
	j.open, j.cancelOpen = context.WithCancel(j.alive)
	return j
}

// Env returns what the job was joined with.
func (j *Job) Env() Env { return j.env }

// Rank returns this process's rank.
func (j *Job) Rank() int { return j.env.Rank }

// Size returns how many ranks the job began with.
func (j *Job) Size() int { return j.env.Size }

// Close leaves the job. A process that exits without it has died, as the others see it.
//
// Close a job after its groups. A rank that has left cannot tell its peers reliably of an abort, so a
// group on several machines that is still open fails on the others, when their work next needs a lease.
//
// Meetings in progress end with [ErrClosed]. Close waits for callbacks
// of Follow that are running, so they must not call it. Closing again does nothing.
func (j *Job) Close() error {
	j.closing.Do(func() {
		j.mu.Lock()
		j.cancelOpen()
		j.mu.Unlock()
		if j.leaveLimit > 0 {
			defer time.AfterFunc(j.leaveLimit, j.cancelAlive).Stop()
		}
		j.fanOut(j.everyone(), func(to int) { j.send(j.alive, to, j.leaveMessage(to), nil) })
		j.halt()
	})
	return nil
}

// halt ends every goroutine and connection, without a word to the others.
func (j *Job) halt() {
	j.cancelAlive()
	j.wg.Wait()
}

func (j *Job) everyone() []int { return ranklist.UpTo(j.env.Size) }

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
