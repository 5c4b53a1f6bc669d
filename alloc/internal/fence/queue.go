package fence

import (
	"cmp"
	"context"
	"math"
	"slices"

	"github.com/segalloc/segalloc/alloc/internal/wait"
)

// Ticket numbers the frees of one queue in their order, from 1.
type Ticket uint64

// AllTickets is higher than any ticket.
const AllTickets Ticket = math.MaxUint64

// Queue holds the pending frees of one heap, whose lock guards it. T identifies a block. The zero Queue is empty.
//
// Each free waits in the wait list of one of its conditions, and moves on to the next when that has
// ended. So a poll of the queue costs one step for each stream and hold, and none for the frees
// that still wait, of which a hung stream can have thousands.
//
// The device is asked without the heap's lock, so a poll has three steps: [Queue.Conditions] under
// the lock, [Conditions.Poll] without it, and [Queue.Requeue] under it again.
type Queue[T any] struct {
	lists  []*waitList[T]
	byCond map[condition]*waitList[T]
	spare  *waitList[T] // This is an empty wait list, kept so that a steady run of frees makes no garbage.
	ended  []entry[T]   // These have no condition left, and Collect has yet to return them.
	count  int
	last   Ticket
}

// condition is a timeline or a hold.
type condition struct {
	timeline *Timeline
	hold     *Hold
}

type waitList[T any] struct {
	condition
	entries []entry[T] // They are in the order of their epochs.
}

type entry[T any] struct {
	block  T
	uses   *Uses
	ticket Ticket
	epoch  epoch // This is the epoch that it waits for, in the wait list of a timeline.
}

// Len returns the number of pending frees.
func (q *Queue[T]) Len() int { return q.count }

// LastTicket returns the ticket of the newest free that there has been.
func (q *Queue[T]) LastTicket() Ticket { return q.last }

// Add takes in a block on whose uses Freed has been called.
func (q *Queue[T]) Add(block T, uses *Uses) {
	q.count++
	q.last++
	q.place(entry[T]{block: block, uses: uses, ticket: q.last})
}

// place puts an entry in the wait list of its first condition, and reports whether it has one.
func (q *Queue[T]) place(e entry[T]) bool {
	var c condition
	c, e.epoch = e.uses.firstCondition()
	if c == (condition{}) {
		q.ended = append(q.ended, e)
		return false
	}
	l := q.listOf(c)
	at := len(l.entries)
	for at > 0 && l.entries[at-1].epoch > e.epoch {
		at--
	}
	l.entries = slices.Insert(l.entries, at, e)
	return true
}

func (q *Queue[T]) listOf(c condition) *waitList[T] {
	if last := len(q.lists) - 1; last >= 0 && q.lists[last].condition == c { // Most frees are like the one before.
		return q.lists[last]
	}
	l := q.byCond[c]
	if l == nil {
		if q.byCond == nil {
			q.byCond = map[condition]*waitList[T]{}
		}
		l, q.spare = q.spare, nil
		if l == nil {
			l = new(waitList[T])
		}
		l.condition = c
		q.byCond[c] = l
		q.lists = append(q.lists, l)
	}
	return l
}

// dropEmptyLists must follow any removal of entries, because other code relies on a wait list having one.
func (q *Queue[T]) dropEmptyLists() {
	q.lists = slices.DeleteFunc(q.lists, func(l *waitList[T]) bool {
		if len(l.entries) == 0 {
			delete(q.byCond, l.condition)
			l.condition = condition{}
			q.spare = l
		}
		return len(l.entries) == 0
	})
}

// Conditions is what the pending frees of a queue were waiting for at one moment.
type Conditions struct {
	frontier frontier
	holds    []*Hold
}

// Conditions returns the streams and holds that are worth polling.
func (q *Queue[T]) Conditions() (c Conditions) {
	for _, l := range q.lists {
		switch {
		case l.timeline != nil:
			if c.frontier == nil {
				c.frontier = frontier{}
			}
			c.frontier.add(Point{l.timeline, l.entries[len(l.entries)-1].epoch})
		case l.hold.Poll != nil:
			c.holds = append(c.holds, l.hold)
		}
	}
	return c
}

// Poll asks each stream and hold once, and returns the errors of the streams that could not be asked.
func (c Conditions) Poll(ctx context.Context) map[*Timeline]error {
	// The newest hold goes first. Collectives end in order, so its owner then knows of the others without asking the device.
	for _, h := range slices.Backward(c.holds) {
		h.poll()
	}
	return c.frontier.query(ctx)
}

// Requeue moves on the frees whose condition has ended. It reports whether
// one of them now waits for another condition, which a further poll should poll.
func (q *Queue[T]) Requeue() (lookAgain bool) {
	for _, l := range q.lists { // A wait list that this loop adds has nothing to move yet.
		n := 0
		for n < len(l.entries) && l.hasEnded(l.entries[n]) {
			n++
		}
		for _, e := range l.entries[:n] { // None returns to l, whose condition has ended for it.
			lookAgain = q.place(e) || lookAgain
		}
		l.entries = slices.Delete(l.entries, 0, n)
	}
	q.dropEmptyLists()
	return lookAgain
}

func (l *waitList[T]) hasEnded(e entry[T]) bool {
	if l.timeline != nil {
		return Point{l.timeline, e.epoch}.Passed()
	}
	return !l.hold.Held()
}

// Collect removes the frees up to a ticket that have no condition left, and calls complete for each, oldest first.
func (q *Queue[T]) Collect(upTo Ticket, complete func(T)) {
	slices.SortFunc(q.ended, byTicket)
	n := 0
	for n < len(q.ended) && q.ended[n].ticket <= upTo {
		complete(q.ended[n].block)
		n++
	}
	q.count -= n
	q.ended = slices.Delete(q.ended, 0, n)
}

func byTicket[T any](x, y entry[T]) int { return cmp.Compare(x.ticket, y.ticket) }

// ReportBlockers records in found what the frees up to a ticket wait for, given what [Conditions.Poll] returned. It leaves
// out lasting holds. It reports whether one of those frees waits for a stream that a capture has muted.
func (q *Queue[T]) ReportBlockers(upTo Ticket, failed map[*Timeline]error, found *wait.Blockers) (muted bool) {
	for _, l := range q.lists {
		i := slices.IndexFunc(l.entries, func(e entry[T]) bool { return e.ticket <= upTo })
		switch {
		case i < 0:
		case l.hasEnded(l.entries[i]): // It has ended since Requeue, and the next poll will complete the free.
			found.Waiting = true
		case l.timeline != nil:
			p := Point{l.timeline, l.entries[i].epoch}
			muted = muted || p.Unknowable()
			found.Waiting = p.reportBlocker(failed, found) || p.Passed() || found.Waiting
		case !l.hold.Kind.lasting():
			found.AddHolder(l.hold.Holder)
		}
	}
	return muted
}

// Awaitable returns the tickets of the chosen frees that are under no lasting hold, oldest first.
func (q *Queue[T]) Awaitable(chosen func(T) bool) (tickets []Ticket) {
	add := func(entries []entry[T]) {
		for _, e := range entries {
			if chosen(e.block) && e.uses.LastingHold() == nil {
				tickets = append(tickets, e.ticket)
			}
		}
	}
	add(q.ended)
	for _, l := range q.lists {
		add(l.entries)
	}
	slices.Sort(tickets)
	return tickets
}

// Exports returns the names of the holds of the kind Export that frees are waiting for.
func (q *Queue[T]) Exports() (holders []string) {
	for _, l := range q.lists {
		if l.hold == nil || !l.hold.Kind.lasting() {
			continue
		}
		for _, e := range l.entries { // A free waits in one wait list, and may be under other holds too.
			if h := e.uses.HeldBy(Export); h != nil {
				holders = append(holders, h.Holder)
			}
		}
	}
	return holders
}

// MoveTo passes the chosen frees to another queue, where they are the newest.
func (q *Queue[T]) MoveTo(to *Queue[T], chosen func(T) bool) {
	var moved []entry[T]
	take := func(e entry[T]) bool {
		if !chosen(e.block) {
			return false
		}
		moved = append(moved, e)
		return true
	}
	q.ended = slices.DeleteFunc(q.ended, take)
	for _, l := range q.lists {
		l.entries = slices.DeleteFunc(l.entries, take)
	}
	q.dropEmptyLists()
	q.count -= len(moved)
	slices.SortFunc(moved, byTicket)
	for _, e := range moved {
		to.Add(e.block, e.uses)
	}
}
