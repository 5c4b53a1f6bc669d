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

// registration runs the ranks as threads, since processes that share a GPU take turns on it.
func (m machine) registration(ctx context.Context) (err error) {
	var devices segalloc.Devices
	defer func() { err = errors.Join(err, devices.Close()) }()
	for rank := range ranks {
		mem, err := m.open(rank)
		if err != nil {
			return err
		}
		devices = append(devices, mem)
	}
	comms, err := m.lib.CreateAll(ctx, devices.Hooks(), comm.WithTimeout(30*time.Second))
	if err != nil {
		return err
	}
	fmt.Print("Microseconds an operation, registered / not registered, and the speed-up, by the size of one rank's share.\n\n| |")
	for _, size := range sizes {
		fmt.Printf(" %v |", size)
	}
	fmt.Print("\n|---|", strings.Repeat("--:|", len(sizes)), "\n")
	defer fmt.Println()
	return comms.Each(ctx, timeRows)
}

func timeRows(ctx context.Context, c *comm.Comm) error {
	mem := c.Allocator()
	s, streamErr := mem.NewStream()
	apart, poolErr := mem.NewPool("not registered", alloc.ByInvitation())
	if err := errors.Join(streamErr, poolErr); err != nil {
		return err
	}
	var memory [2]buffers
	for i, pool := range []*alloc.Pool{mem.DefaultPool(), apart} {
		send, sendErr := pool.Alloc(ranks*sizes[len(sizes)-1], s)
		recv, recvErr := pool.Alloc(send.Size(), s)
		if err := errors.Join(sendErr, recvErr, s.Fill(send, 0), s.Fill(recv, 0), s.Synchronize(ctx)); err != nil {
			return err
		}
		memory[i] = buffers{send, recv}
	}
	for _, r := range rows {
		line := "| " + r.name + " |"
		for _, size := range sizes {
			var times [2][]time.Duration
			for round := range 2 * (rounds + 1) { // the two kinds of memory take turns
				op, err := r.op(memory[round%2], size, c.Rank())
				if err != nil {
					return err
				}
				took, err := timeRound(ctx, c, s, op)
				if err != nil {
					return err
				}
				times[round%2] = append(times[round%2], took)
			}
			with, without := microseconds(quantile(times[0][1:], 0.5)), microseconds(quantile(times[1][1:], 0.5))
			line += fmt.Sprintf(" %.0f / %.0f, %.2f |", with, without, without/with)
		}
		if c.Rank() == ranks-1 { // not the root, which may be done before its data has arrived
			fmt.Println(line)
		}
	}
	return nil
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
