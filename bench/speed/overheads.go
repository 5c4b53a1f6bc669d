package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/replay"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/trace"
)

// variant is segalloc with a setting that key names. prepare, unless it is nil, is called once it is open.
func variant(key string, backend segalloc.Backend, prepare func(*ours) error, options ...alloc.Option) candidate[*ours] {
	return candidate[*ours]{key + "/" + label(lean), func() (*ours, error) {
		o, err := openOurs(backend, options...)
		if err == nil && prepare != nil {
			if err = prepare(o); err != nil {
				err = errors.Join(err, o.close())
			}
		}
		return o, err
	}}
}

// recorders returns segalloc with each way of recording events, and with none.
func (s *session) recorders(backend segalloc.Backend) []candidate[*ours] {
	subscribe := func(o *ours) error {
		o.Subscribe(func(trace.Event) {})
		return nil
	}
	return []candidate[*ours]{
		variant("record=nothing", backend, nil),
		variant("record=history", backend, nil, alloc.WithHistory(s.events)),
		variant("record=subscriber", backend, subscribe),
		variant("record=stacks", backend, nil, alloc.WithHistory(s.events), alloc.WithStacks()),
	}
}

func (s *session) recordingCases() {
	for _, n := range []int{1, widest} {
		name := fmt.Sprint("Recording/work=pair/goroutines=", n)
		with(s, name, s.recorders(s.backend), func(g group[*ours]) {
			g.each(name, func(r *runner[*ours]) error { // A history takes memory until it is full, which must not be timed.
				_, err := r.it.pairs(onAStreamEach(n), s.events/(2*n)+1)
				return err
			})
			g.time(name, func(o *ours, repeats int) (reading, error) { return o.pairs(onAStreamEach(n), repeats) })
		})
	}

	if len(s.traces) > 0 {
		s.recordedReplay(s.traces[len(s.traces)-1])
	}
}

// recordedReplay is always on sim. A warm replay makes no driver call, and on a GPU, four allocators would take long to get there.
func (s *session) recordedReplay(path string) {
	name := "Recording/work=replay/trace=" + traceName(path) + "/backend=sim"
	with(s, name, s.recorders(segalloc.Sim), func(g group[*ours]) {
		w, err := replay.ReadFile(path, replay.BusiestDevice)
		if !s.note(name, err) {
			return
		}
		g.each(name, func(r *runner[*ours]) error {
			if err := r.it.load(w); err != nil {
				return err
			}
			return r.history.settle(r.it)
		})
		g.time(name, (*ours).passes)
	})
}

// attach makes a communicator of one rank, which has registered every segment on return.
func (o *ours) attach() (*comm.Comm, error) {
	ranks, err := local.New(context.Background(), []*hooks.Hooks{o.Hooks})
	if err != nil {
		return nil, err
	}
	return ranks[0], nil
}

func withCommunicators(backend segalloc.Backend, n int) candidate[*ours] {
	return variant(fmt.Sprint("communicators=", n), backend, func(o *ours) error {
		for range n {
			if _, err := o.attach(); err != nil {
				return err
			}
		}
		return nil
	})
}

// misses times n allocations that each map a segment.
func (o *ours) misses(n int) (sum reading, err error) {
	for range n {
		r, err := o.firstBlock(smallSize)
		if err != nil {
			return sum, err
		}
		sum.Ops, sum.Elapsed = sum.Ops+r.Ops, sum.Elapsed+r.Elapsed
	}
	return sum, nil
}

func (s *session) attachedCases() {
	var all []candidate[*ours]
	for _, n := range []int{0, 1, 8, 64} {
		all = append(all, withCommunicators(s.backend, n))
	}
	compare(s, "Attached/work=hit", all, func(o *ours, n int) (reading, error) { return o.pairs(onAStreamEach(1), n) })
	compare(s, "Attached/work=miss", all, (*ours).misses)
}
