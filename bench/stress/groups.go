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
	"github.com/segalloc/segalloc/bench/stress/internal/monitor"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/poll"
)

const (
	collectivePause = 4 * time.Millisecond
	longestProbe    = 2 * time.Second
	hangFor         = 20 * time.Millisecond
	// A group runs up to so many collectives. One on a GPU takes seconds to make and to end, so it runs more.
	longestLife, longestOnGPU = 24, 200
)

var endings = []activity{abortHung, closeBusy, abortBusy, closeIdle, abortIdle}

// groupDriver makes one group after another. It runs collectives on all the ranks of each, and then closes or aborts it.
type groupDriver struct {
	*actor
	round   *round
	members []*groupRank
	group   comm.Ranks
}

// groupRank is what the group driver keeps for one rank of the group.
type groupRank struct {
	verifier
	stream stream
	engine *monitor.Engine // the latest
}

func (g *round) driveGroups(ctx context.Context, a *actor) {
	d := &groupDriver{actor: a, round: g}
	for _, k := range g.ranks {
		s := &groupRank{verifier: verifier{actor: a, rank: k}}
		var err error
		if s.stream, err = s.newStream(); err != nil {
			return
		}
		defer s.closeStream(s.stream)
		d.members = append(d.members, s)
	}
	for first := true; first || ctx.Err() == nil; first = false {
		if !d.makeGroup() {
			continue
		}
		ending, life := d.ending(), longestLife
		if isGPU(d.Devices[0]) {
			life = longestOnGPU
		}
		if d.isUntested(ending) { // Get soon to an ending that has not been tested yet.
			life /= 8
		}
		d.runCollectives(ctx, 1+d.random.IntN(life))
		d.do(ending, func() error { return d.end(ending) })
	}
}

// makeGroup reports whether it has made a group. Now and then, that first runs a collective on blocks that span.
// Those are allocated beforehand, since the group may keep their pool whole.
func (d *groupDriver) makeGroup() bool {
	sh := d.largeShape()
	var parts []part
	if d.can.aliases && (d.isUntested(collectiveOnSpan) || d.oneIn(4)) {
		parts = d.prepareSpans(sh)
	}
	if !d.do(attachGroup, func() error { return d.attach(parts != nil) }) {
		d.release(parts)
		return false
	}
	if parts != nil {
		d.do(collectiveOnSpan, func() error { return d.classify(d.issue(sh, parts, nil)) })
	}
	// These blocks are newer than the group, which has perhaps not taken their pool, and the workers move pages meanwhile.
	for n := d.random.IntN(4); n > 0 && d.can.aliases && d.group[0].TakesSpans(); n-- {
		if parts = d.prepareSpans(sh); parts != nil {
			d.do(collectiveOnSpan, func() error { return d.classify(d.issue(sh, parts, nil)) })
		}
	}
	return true
}

// ending returns one of the ways to end a group that have been done least often.
func (d *groupDriver) ending() activity {
	choices := slices.DeleteFunc(slices.Clone(endings), func(e activity) bool { return !d.counts[e].required })
	d.random.Shuffle(len(choices), func(i, j int) { choices[i], choices[j] = choices[j], choices[i] })
	return slices.MinFunc(choices, func(x, y activity) int { return cmp.Compare(d.done(x), d.done(y)) })
}

// hasInjectedCause reports whether a group may fail with err. Between ranks, only the text of a cause is passed on.
func hasInjectedCause(err error) bool {
	return strings.Contains(err.Error(), monitor.ErrInjected.Error()) || strings.Contains(err.Error(), "is "+alloc.ErrPaused.Error())
}

// classify returns an error that is expected if the group's failure has a cause in the run.
func (d *groupDriver) classify(err error) error {
	if err == nil || expected(err) && !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	for _, c := range d.group {
		err = errors.Join(err, c.Err())
	}
	if hasInjectedCause(err) {
		return errors.Join(errNotNow, err)
	}
	return errors.New(err.Error()) // The new error wraps nothing, so it does not count as expected.
}

// bounded returns a context that ends well before the step would count as a hang, so that the error says more.
func (d *groupDriver) bounded() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), d.Timeout*3/4)
}

// excludeCaptures keeps captures out, on a GPU, until its result is called.
func (d *groupDriver) excludeCaptures() (release func()) {
	if !isGPU(d.Devices[0]) {
		return func() {}
	}
	d.round.captureMu.Lock()
	return d.round.captureMu.Unlock
}

// monitorEngines puts a monitor between each rank and its engine. Without spans, the group stages the blocks that span pages.
func (d *groupDriver) monitorEngines(spans bool) comm.Option {
	return comm.WithEngineWrapper(func(h *hooks.Hooks, name string, e comm.Engine) comm.Engine {
		i := slices.IndexFunc(d.members, func(s *groupRank) bool { return s.rank.mem == h.Allocator() })
		if i < 0 { // The group driver reports a group that is on other hooks than it was given.
			return e
		}
		s := d.members[i]
		s.engine = s.rank.dev.NewEngine(s.rank.newName(name+" in group"), e)
		s.engine.NoSpans = !spans
		return s.engine
	})
}

func (d *groupDriver) attach(takesPaged bool) (err error) {
	defer d.excludeCaptures()()
	var all []*hooks.Hooks
	var missed []func(*monitor.Target) *block
	for _, s := range d.members {
		s.engine = nil
		var invited []*alloc.Pool
		if takesPaged {
			invited = append(invited, s.rank.paged.Pool)
		}
		all = append(all, s.rank.hooks.WithAllPools(invited...))
		missed = append(missed, s.rank.registrationCheck(func(p pool) bool { return isPublic(p) || slices.Contains(invited, p.Pool) }))
	}
	options := []comm.Option{comm.WithDumpDir(d.dumps), comm.WithTimeout(d.Timeout / 2), d.monitorEngines(d.oneIn(2))}
	if d.oneIn(4) {
		options = append(options, comm.Inline())
	}
	ctx, cancel := d.bounded()
	defer cancel()
	if d.group, err = d.NewGroup(ctx, all, options...); err != nil {
		d.group = nil
		for _, s := range d.members { // their aborts may outlast the allocator's timeout
			err = errors.Join(err, poll.Until(ctx, func() (bool, error) { return s.engine == nil || s.engine.Target.Ended(), nil }))
		}
		return d.classify(err)
	}
	for i, s := range d.members {
		if len(d.group) != len(d.members) || s.engine == nil || d.group[i].Allocator() != s.rank.mem || d.group[i].Rank() != i {
			return fmt.Errorf("NewGroup has not attached rank %d to the hooks that it was given for it", i)
		}
	}
	for i, s := range d.members {
		// A group that has failed since may have let go of anything.
		if b := missed[i](s.engine.Target); b != nil && d.group[i].Err() == nil {
			s.rank.unregistered(seedRule, d.group[i].Name(), b)
		}
	}
	return nil
}

// runCollectives stops early if the group fails, or after the first if ctx has ended.
func (d *groupDriver) runCollectives(ctx context.Context, n int) {
	for ; n > 0 && d.failure() == nil; n-- {
		time.Sleep(d.upTo(collectivePause))
		d.do(collective, func() error { return d.classify(d.collective(d.anyShape(), nil)) })
		if ctx.Err() != nil {
			return
		}
	}
}

func (d *groupDriver) failure() (err error) {
	for _, c := range d.group {
		err = errors.Join(err, c.Err())
	}
	return err
}

// end ends the group in the given way. If it cannot get the group into that state, it ends it all the same.
func (d *groupDriver) end(how activity) (err error) {
	defer d.excludeCaptures()()
	ctx, cancel := d.bounded()
	defer cancel()
	var ended error
	finish := sync.OnceFunc(func() {
		switch {
		case how == closeIdle || how == closeBusy:
			ended = d.group.Close(ctx)
		case d.oneIn(2):
			ended = d.group.Abort(ctx)
		default: // the others must follow by themselves
			ended = pick(d.actor, d.group).Abort(ctx)
		}
	})
	switch err = d.failure(); {
	case err != nil:
	case how == closeBusy:
		err = d.collective(d.anyShape(), finish)
	case how == abortBusy:
		if err = d.collective(d.anyShape(), finish); errors.Is(err, errCutShort) {
			err = nil
		}
	case how == abortHung:
		err = d.hang(finish)
	}
	finish()
	// A peer that has no link may not hear of an abort.
	if how != closeIdle && how != closeBusy {
		ended = errors.Join(ended, d.group.Abort(ctx))
	}
	for _, c := range d.group {
		<-c.Done()
	}
	if d.failure() != nil { // To abort a group whose failure one has been given is to deal with it, so the streams report it no more.
		_ = d.group.Abort(ctx) // The outcome is in ended already.
	}
	d.tolerate(d.classify(ended))
	return d.classify(err)
}

// hang has one rank launch alone, sees that allocation goes on, and aborts.
func (d *groupDriver) hang(abort func()) error {
	// An engine may connect to its peers in the first collective of a shape.
	sh := d.anyShape()
	sh.kind = comm.AllGather
	if err := d.collective(sh, nil); err != nil {
		return err
	}
	s := d.members[0]
	p, err := s.prepare(sh, (*groupRank).buffer, len(d.members))
	if err != nil {
		return err
	}
	var work *comm.Work
	launches, returned := s.engine.Launches.Load(), make(chan struct{})
	go func() {
		defer close(returned)
		if work, err = d.group[0].Batch(context.Background(), s.stream.Stream, p.op); err == nil {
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
			for _, writer := range d.members {
				b.writers = append(b.writers, writer.engine)
			}
			s.rank.freeHeld(d.actor, b) // a peer may still write to it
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

// probe allocates on a goroutine of its own, so that the group driver is free to end a hang that has stopped it.
func (s *groupRank) probe() (ended <-chan struct{}, err error) {
	done, result := make(chan struct{}), make(chan error, 1)
	go func() {
		defer close(done)
		b, err := s.rank.alloc(s.rank.defaultPool, device.MiB, nil)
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
