// Package deviceorder keeps the work of one device's groups in the order of its issue.
//
// A GPU may run the kernels of different streams one at a time, in any order, so collectives of
// different groups could wait for each other for ever. Work therefore goes in steps, each of which
// waits for all of the step before. Outside a plan, a step is one launch.
package deviceorder

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// Work is one launch.
type Work interface {
	// HoldBack makes what is enqueued on s from now on wait for the work.
	HoldBack(o device.Orderer, s *alloc.Stream) error
}

// Step tells one step of one run of a plan from any other.
type Step struct{ _ byte }

// Order is safe for concurrent use. The zero Order is ready.
type Order struct {
	turn   chan struct{} // It has a value while a group launches, and serves the waiting groups in order. The first Join makes it.
	ended  atomic.Uint64 // This counts the work that has been seen to end.
	joined atomic.Uint64

	mu            sync.Mutex
	launching     *Group // It holds the turn.
	admitted      bool   // Its work is the last in front.
	front, behind []Work // These are the newest step, and the one before.
	step          *Step
}

// Group is one communicator's place in an order. Its launches are made one at a time.
type Group struct {
	order   *Order
	left    bool // The order's lock guards it.
	waitFor []Work
}

// Join returns the place of a new group.
func (o *Order) Join() *Group {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.joined.Add(1) == 1 {
		o.turn = make(chan struct{}, 1)
	}
	return &Group{order: o}
}

// Joined returns how many groups there have been.
func (o *Order) Joined() uint64 { return o.joined.Load() }

// Enter waits until no other group is launching. It reports false if one of the channels is closed first, or if the group has left.
func (g *Group) Enter(stop, alsoStop <-chan struct{}) bool {
	o := g.order
	select {
	case o.turn <- struct{}{}: // A free turn is taken even if a channel is closed.
	default:
		select {
		case o.turn <- struct{}{}:
		case <-stop:
			return false
		case <-alsoStop:
			return false
		}
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if g.left {
		<-o.turn
		return false
	}
	o.launching, o.admitted = g, false
	return true
}

// Admit follows Enter. It adds w to the newest step, if that is the given one, or else to a new step.
// It returns the work that w must wait for, in a slice that is good until the group's next call.
func (g *Group) Admit(w Work, step *Step) (waitFor []Work, sameStep bool) {
	o := g.order
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.launching != g {
		return nil, false
	}
	sameStep = step != nil && step == o.step
	if !sameStep {
		o.front, o.behind, o.step = o.behind[:0], o.front, step
	}
	o.front, o.admitted = append(o.front, w), true
	g.waitFor = append(g.waitFor[:0], o.behind...)
	return g.waitFor, sameStep
}

// Exit lets the next group launch.
func (g *Group) Exit() {
	g.order.mu.Lock()
	defer g.order.mu.Unlock()
	g.exit()
}

func (g *Group) exit() {
	if o := g.order; o.launching == g {
		o.launching = nil
		<-o.turn
	}
}

// Leave takes a group that has failed out of the order, also in the middle of a launch, since that may never return.
// Such a launch may not have waited for the step before it, so the next step waits for that one in its place.
func (g *Group) Leave() {
	o := g.order
	o.mu.Lock()
	defer o.mu.Unlock()
	g.left = true
	if o.launching == g && o.admitted {
		o.front, o.behind, o.step = slices.Concat(o.front[:len(o.front)-1], o.behind), nil, nil
	}
	g.exit()
}

// NoteEnded counts work of the group's that has ended.
func (g *Group) NoteEnded() { g.order.ended.Add(1) }

// Ended returns how much of the device's work has ended. While the count rises, the queue is moving.
func (g *Group) Ended() uint64 { return g.order.ended.Load() }
