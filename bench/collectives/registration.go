package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
)

const (
	rounds   = 9  // of which the median counts
	inARound = 10 // operations, back to back
)

// sizes are of one rank's share.
var sizes = []device.Size{16 * device.KiB, device.MiB, 16 * device.MiB, 128 * device.MiB}

// row is a collective, and how many shares its blocks hold.
type row struct {
	name            string
	kind            comm.Kind
	sends, receives device.Size
}

var rows = []row{
	{"all-reduce", comm.AllReduce, 1, 1},
	{"all-reduce in place", comm.AllReduce, 0, 1},
	{"all-gather", comm.AllGather, 1, ranks},
	{"reduce-scatter", comm.ReduceScatter, ranks, 1},
	{"broadcast", comm.Broadcast, 0, 1},
	{"reduce", comm.Reduce, 1, 1},
	{"gather", comm.Gather, 1, ranks},
	{"scatter", comm.Scatter, ranks, 1},
	{"all-to-all", comm.AllToAll, ranks, ranks},
	{"permute", comm.Permute, 1, 1},
	{"send and receive", comm.Send, 1, 1},
}

// buffers are the largest that a row needs.
type buffers struct{ send, recv alloc.Block }

func (r row) op(b buffers, share device.Size, rank int) (comm.Op, error) {
	send, sendErr := b.send.Slice(0, r.sends*share)
	recv, recvErr := b.recv.Slice(0, r.receives*share)
	op := comm.Op{Kind: r.kind, Send: send, Recv: recv, Type: comm.Float32, Pairs: []comm.Pair{{From: 0, To: 1}, {From: 1, To: 0}}}
	if r.sends == 0 {
		op.Send = recv
	}
	if r.kind == comm.Send {
		op.Kind, op.Peer = []comm.Kind{comm.Send, comm.Recv}[rank], 1-rank
	}
	return op, errors.Join(sendErr, recvErr)
}

// mode is a way for a group to take its memory.
type mode struct {
	name    string
	option  comm.Option
	windows bool
}

var modes = []mode{
	{"not registered", comm.NoRegistration(), false},
	{"registered", nil, false},
	{"window", nil, true},
	{"copy engines", comm.CopyEngines(), true},
}

// rig is one rank, with a group for each mode. All of them use the same blocks.
type rig struct {
	buffers
	mem     *segalloc.Memory
	stream  *alloc.Stream
	groups  []*comm.Comm
	meeting chan struct{}
}

// eachRank runs the ranks as threads, since processes that share a GPU take turns on it.
func (m machine) eachRank(ctx context.Context, f func(context.Context, *rig) error) (err error) {
	var devices segalloc.Devices
	defer func() { err = errors.Join(err, devices.Close()) }()
	for rank := range ranks {
		mem, err := m.open(rank)
		if err != nil {
			return err
		}
		devices = append(devices, mem)
	}
	groups := make([]comm.Ranks, len(modes))
	for i, mode := range modes {
		if groups[i], err = m.lib.CreateAll(ctx, devices.Hooks(), comm.WithTimeout(30*time.Second), mode.option); err != nil {
			return err
		}
	}
	meeting := make(chan struct{})
	return groups[0].Each(ctx, func(ctx context.Context, c *comm.Comm) error {
		r := &rig{mem: devices[c.Rank()], meeting: meeting}
		for _, g := range groups {
			r.groups = append(r.groups, g[c.Rank()])
		}
		if err := r.prepare(ctx); err != nil {
			return err
		}
		return f(ctx, r)
	})
}

func (r *rig) prepare(ctx context.Context) (err error) {
	if r.stream, err = r.mem.NewStream(); err != nil {
		return err
	}
	pool, err := r.mem.NewPool("buffers", alloc.Lockstep())
	if err != nil {
		return err
	}
	for _, b := range []*alloc.Block{&r.send, &r.recv} {
		if *b, err = pool.Alloc(ranks*sizes[len(sizes)-1], r.stream); err != nil {
			return err
		}
		if err := errors.Join(r.stream.Fill(*b, 0), r.stream.Synchronize(ctx)); err != nil {
			return err
		}
	}
	for i, c := range r.groups {
		if !modes[i].windows {
			continue
		}
		made, err := c.RegisterWindows(ctx, pool)
		if err != nil {
			return err
		}
		if !made && r.prints() {
			fmt.Printf("NCCL has no windows here, so %q is the same as \"registered\".\n\n", modes[i].name)
		}
	}
	return nil
}

// meet waits for the other rank without a kernel. One that spins would keep a rank on the same GPU from loading its kernels.
func (r *rig) meet(ctx context.Context) error {
	select {
	case r.meeting <- struct{}{}:
	case <-r.meeting:
	case <-ctx.Done():
	}
	return ctx.Err()
}

// prints is not true of the root, which may be done before its data has arrived.
func (r *rig) prints() bool { return r.groups[0].Rank() == ranks-1 }

func timeRows(ctx context.Context, r *rig) error {
	if r.prints() {
		fmt.Print("Microseconds an operation, not registered / registered / window / copy engines, by the size of one rank's share.\n\n| |")
		for _, size := range sizes {
			fmt.Printf(" %v |", size)
		}
		fmt.Print("\n|---|", strings.Repeat("--:|", len(sizes)), "\n")
		defer fmt.Println()
	}
	for _, row := range rows {
		line := "| " + row.name + " |"
		for _, size := range sizes {
			op, err := row.op(r.buffers, size, r.groups[0].Rank())
			if err != nil {
				return err
			}
			cell, err := r.timeModes(ctx, op)
			if err != nil {
				return err
			}
			line += " " + cell + " |"
		}
		if r.prints() {
			fmt.Println(line)
		}
	}
	return nil
}

// timeModes has the modes take turns, and leaves out the first round of each.
func (r *rig) timeModes(ctx context.Context, op comm.Op) (string, error) {
	times := make([][]time.Duration, len(modes))
	for range rounds + 1 {
		for i, c := range r.groups {
			took, err := timeRound(ctx, c, r.stream, op)
			if err != nil {
				return "", err
			}
			times[i] = append(times[i], took)
		}
	}
	var medians []string
	for _, each := range times {
		medians = append(medians, fmt.Sprintf("%.0f", microseconds(quantile(each[1:], 0.5))))
	}
	return strings.Join(medians, " / "), nil
}

// timeRound returns the wall time of one operation, from the first call to the end of the last.
func timeRound(ctx context.Context, c *comm.Comm, s *alloc.Stream, op comm.Op) (time.Duration, error) {
	err := c.Barrier(ctx, s)
	start := time.Now()
	var w *comm.Work
	for i := 0; i < inARound && err == nil; i++ {
		w, err = c.Batch(ctx, s, op)
	}
	for done := false; !done && err == nil; { // Wait naps, which would show in the short ones
		done, err = w.Done()
	}
	return time.Since(start) / inARound, err
}
