package stress

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/stress/internal/witness"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/poll"
)

const (
	leaderRest   = 4 * time.Millisecond
	longestProbe = 2 * time.Second
	hangFor      = 20 * time.Millisecond
	// A group runs up to so many collectives. One on a GPU takes seconds to make and to end, so it runs more.
	longestLife, longestOnGPU = 24, 200
)

var endings = []activity{abortHung, closeBusy, abortBusy, closeIdle, abortIdle}

// leader drives all the ranks of one group after another.
type leader struct {
	*actor
	round *round
	sides []*side
	group comm.Ranks
}

// side is the leader's part in one rank.
type side struct {
	hand
	stream stream
	engine *witness.Engine // the latest
}

func (g *round) lead(ctx context.Context, a *actor) {
	l := &leader{actor: a, round: g}
	for _, k := range g.ranks {
		s := &side{hand: hand{actor: a, rank: k}}
		var err error
		if s.stream, err = s.newStream(); err != nil {
			return
		}
		defer s.closeStream(s.stream)
		l.sides = append(l.sides, s)
	}
	for first := true; first || ctx.Err() == nil; first = false {
		if !l.form() {
			continue
		}
		ending, life := l.ending(), longestLife
		if isGPU(l.Devices[0]) {
			life = longestOnGPU
		}
		if l.wants(ending) { // first things first
			life /= 8
		}
		l.runCollectives(ctx, 1+l.random.IntN(life))
		l.do(ending, func() error { return l.end(ending) })
	}
}

// form reports whether it has made a group. Now and then, that first runs a collective on blocks that span.
// Those are allocated beforehand, since the group may keep their pool whole.
func (l *leader) form() bool {
	sh := l.largeShape()
	var parts []part
	if l.can.aliases && (l.wants(collectiveOnSpan) || l.oneIn(4)) {
		parts = l.prepareSpans(sh)
	}
	if !l.do(attachGroup, func() error { return l.attach(parts != nil) }) {
		l.release(parts)
		return false
	}
	if parts != nil {
		l.do(collectiveOnSpan, func() error { return l.judge(l.issue(sh, parts, nil)) })
	}
	// These blocks are newer than the group, which has perhaps not taken their pool, and the workers move pages meanwhile.
	for n := l.random.IntN(4); n > 0 && l.can.aliases && l.group[0].TakesSpans(); n-- {
		if parts = l.prepareSpans(sh); parts != nil {
			l.do(collectiveOnSpan, func() error { return l.judge(l.issue(sh, parts, nil)) })
		}
	}
	return true
}

// ending returns one of those that have been done least.
func (l *leader) ending() activity {
	choices := slices.DeleteFunc(slices.Clone(endings), func(e activity) bool { return !l.counts[e].required })
	l.random.Shuffle(len(choices), func(i, j int) { choices[i], choices[j] = choices[j], choices[i] })
	return slices.MinFunc(choices, func(x, y activity) int { return cmp.Compare(l.done(x), l.done(y)) })
}

// excused reports whether a group may fail with err. Between ranks, only the text of a cause is passed on.
func excused(err error) bool {
	return strings.Contains(err.Error(), witness.ErrInjected.Error()) || strings.Contains(err.Error(), "is "+alloc.ErrPaused.Error())
}

// judge returns an error that is expected if the group's failure has a cause in the run.
func (l *leader) judge(err error) error {
	if err == nil || expected(err) && !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	for _, c := range l.group {
		err = errors.Join(err, c.Err())
	}
	if excused(err) {
		return errors.Join(errNotNow, err)
	}
	return errors.New(err.Error()) // whatever it wraps is no excuse
}

// bounded ends well before the step would count as a hang, so that the error says more.
func (l *leader) bounded() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), l.Timeout*3/4)
}

// becalm keeps captures out, on a GPU, until its result is called.
func (l *leader) becalm() (release func()) {
	if !isGPU(l.Devices[0]) {
		return func() {}
	}
	l.round.calm.Lock()
	return l.round.calm.Unlock
}

// witnessEngines puts a witness between each rank and its engine. Without spans, the group stages the blocks that span pages.
func (l *leader) witnessEngines(spans bool) comm.Option {
	return comm.WithEngineWrapper(func(h *hooks.Hooks, name string, e comm.Engine) comm.Engine {
		i := slices.IndexFunc(l.sides, func(s *side) bool { return s.rank.mem == h.Allocator() })
		if i < 0 { // The leader reports a group that is on other hooks than it was given.
			return e
		}
		s := l.sides[i]
		s.engine = s.rank.dev.NewEngine(s.rank.newName(name+" in group"), e)
		s.engine.NoSpans = !spans
		return s.engine
	})
}

func (l *leader) attach(takesPaged bool) (err error) {
	defer l.becalm()()
	var all []*hooks.Hooks
	var missed []func(*witness.Registrar) *block
	for _, s := range l.sides {
		s.engine = nil
		var invited []*alloc.Pool
		if takesPaged {
			invited = append(invited, s.rank.paged.Pool)
		}
		all = append(all, s.rank.hooks.WithAllPools(invited...))
		missed = append(missed, s.rank.noteLive(func(p pool) bool { return isPublic(p) || slices.Contains(invited, p.Pool) }))
	}
	options := []comm.Option{comm.WithDumpDir(l.dumps), comm.WithTimeout(l.Timeout / 2), l.witnessEngines(l.oneIn(2))}
	if l.oneIn(4) {
		options = append(options, comm.Inline())
	}
	ctx, cancel := l.bounded()
	defer cancel()
	if l.group, err = l.NewGroup(ctx, all, options...); err != nil {
		l.group = nil
		for _, s := range l.sides { // their aborts may outlast the allocator's timeout
			err = errors.Join(err, poll.Until(ctx, func() (bool, error) { return s.engine == nil || s.engine.Registrar.Ended(), nil }))
		}
		return l.judge(err)
	}
	for i, s := range l.sides {
		if len(l.group) != len(l.sides) || s.engine == nil || l.group[i].Allocator() != s.rank.mem || l.group[i].Rank() != i {
			return fmt.Errorf("NewGroup has not attached rank %d to the hooks that it was given for it", i)
		}
	}
	for i, s := range l.sides {
		// A group that has failed since may have let go of anything.
		if b := missed[i](s.engine.Registrar); b != nil && l.group[i].Err() == nil {
			s.rank.unregistered(seedRule, l.group[i].Name(), b)
		}
	}
	return nil
}

// runCollectives stops early if the group fails, or after the first if ctx has ended.
func (l *leader) runCollectives(ctx context.Context, n int) {
	for ; n > 0 && l.failure() == nil; n-- {
		time.Sleep(l.upTo(leaderRest))
		l.do(collective, func() error { return l.judge(l.collective(l.anyShape(), nil)) })
		if ctx.Err() != nil {
			return
		}
	}
}

func (l *leader) failure() (err error) {
	for _, c := range l.group {
		err = errors.Join(err, c.Err())
	}
	return err
}

// end ends the group in the given way. If it cannot get the group into that state, it ends it all the same.
func (l *leader) end(how activity) (err error) {
	defer l.becalm()()
	ctx, cancel := l.bounded()
	defer cancel()
	var ended error
	finish := sync.OnceFunc(func() {
		switch {
		case how == closeIdle || how == closeBusy:
			ended = l.group.Close(ctx)
		case l.oneIn(2):
			ended = l.group.Abort(ctx)
		default: // the others must follow by themselves
			ended = pick(l.actor, l.group).Abort(ctx)
		}
	})
	switch err = l.failure(); {
	case err != nil:
	case how == closeBusy:
		err = l.collective(l.anyShape(), finish)
	case how == abortBusy:
		if err = l.collective(l.anyShape(), finish); errors.Is(err, errCutShort) {
			err = nil
		}
	case how == abortHung:
		err = l.hang(finish)
	}
	finish()
	// A peer that has no link may not hear of an abort.
	if how != closeIdle && how != closeBusy {
		ended = errors.Join(ended, l.group.Abort(ctx))
	}
	for _, c := range l.group {
		<-c.Done()
	}
	if l.failure() != nil { // To abort a group whose failure one has been given is to deal with it, so the streams report it no more.
		_ = l.group.Abort(ctx) // The outcome is in ended already.
	}
	l.tolerate(l.judge(ended))
	return l.judge(err)
}

// hang has one rank launch alone, sees that allocation goes on, and aborts.
func (l *leader) hang(abort func()) error {
	// An engine may connect to its peers in the first collective of a shape.
	sh := l.anyShape()
	sh.kind = comm.AllGather
	if err := l.collective(sh, nil); err != nil {
		return err
	}
	s := l.sides[0]
	p, err := s.prepare(sh, (*side).buffer, len(l.sides))
	if err != nil {
		return err
	}
	var work *comm.Work
	launches, returned := s.engine.Launches.Load(), make(chan struct{})
	go func() {
		defer close(returned)
		if work, err = l.group[0].Batch(context.Background(), s.stream.Stream, p.op); err == nil {
			err = work.Wait(context.Background())
		}
	}()
	_ = poll.Until(context.Background(), func() (bool, error) { return s.engine.Launches.Load() > launches || poll.IsClosed(returned), nil })
	time.Sleep(hangFor)
	probed, stopped := s.probe()
	early := poll.IsClosed(returned)
	abort()
	<-returned
	<-probed
	for _, b := range p.blocks {
		if work != nil && err != nil {
			for _, writer := range l.sides {
				b.writers = append(b.writers, writer.engine)
			}
			s.rank.freeHeld(l.actor, b) // a peer may still write to it
		} else {
			s.free(b)
		}
	}
	switch {
	case err == nil:
		return errors.New("an all-gather has succeeded on one rank alone")
	case early || !errors.Is(err, comm.ErrAborted):
		return err
	case stopped != nil:
		return fmt.Errorf("%w: allocating during the hang: %w", errNotNow, stopped)
	}
	return nil
}

// probe allocates on a goroutine of its own, so that the leader is free to end a hang that has stopped it.
func (s *side) probe() (ended <-chan struct{}, err error) {
	done, result := make(chan struct{}), make(chan error, 1)
	go func() {
		defer close(done)
		b, err := s.rank.alloc(s.rank.standard, device.MiB, nil)
		if s.tolerate(err) {
			s.free(b)
		}
		result <- err
	}()
	select {
	case err = <-result:
	case <-time.After(longestProbe):
		err = errors.New("it has not returned")
	}
	return done, err
}
