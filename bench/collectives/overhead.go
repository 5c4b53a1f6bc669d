package main

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/device"
)

const (
	warmUp   = 3
	bursts   = 35
	inABurst = 128 // calls
	small    = device.KiB
)

// The ways to make a call.
const (
	own     = iota // NCCL's alone
	ordered        // with the three driver calls that put it on another stream
	group
	inline
	ways
)

// cost is the host's time for one call, in each burst.
type cost [ways][]time.Duration

func (c cost) print(layout string) {
	line := ""
	for _, times := range c[ordered:] {
		added := slices.Clone(times)
		for i := range added {
			added[i] -= c[own][i]
		}
		line += fmt.Sprintf(" %+.1f (%.1f to %.1f) |", microseconds(quantile(added, 0.5)), microseconds(quantile(added, 0.25)), microseconds(quantile(added, 0.75)))
	}
	fmt.Printf("| %s | %.1f |%s\n", layout, microseconds(quantile(c[own], 0.5)), line)
}

func (m machine) overhead(ctx context.Context) error {
	fmt.Printf("Microseconds of the host for one all-gather of %v: medians of %d bursts of %d calls, and their quartiles.\n\n", small, bursts, inABurst)
	fmt.Print("| ranks as | ncclAllGather | with the driver's three calls | Comm.AllGather | with Inline |\n|---|--:|--:|--:|--:|\n")
	for _, layout := range []string{"processes", "threads"} {
		first, firstErr := m.lib.NewUniqueID()
		second, secondErr := m.lib.NewUniqueID()
		if err := errors.Join(firstErr, secondErr); err != nil {
			return err
		}
		peer := make(chan error, 1)
		go func() {
			text := hex.EncodeToString(slices.Concat(first[:], second[:]))
			if layout == "threads" {
				peer <- m.playPeer(ctx, text)
				return
			}
			cmd := exec.CommandContext(ctx, os.Args[0], "-peer", text)
			cmd.Stderr = os.Stderr
			peer <- cmd.Run()
		}()
		c, err := m.timeCalls(ctx, []nccl.UniqueID{first, second}, 0)
		if err != nil {
			return err
		}
		if err := <-peer; err != nil {
			return err
		}
		c.print(layout)
	}
	return nil
}

func (m machine) playPeer(ctx context.Context, text string) error {
	const n = len(nccl.UniqueID{})
	ids, err := hex.DecodeString(text)
	if err != nil || len(ids) != 2*n {
		return errors.New("not the ids of two communicators")
	}
	_, err = m.timeCalls(ctx, []nccl.UniqueID{nccl.UniqueID(ids), nccl.UniqueID(ids[n:])}, 1)
	return err
}

func burst(ctx context.Context, c *comm.Comm, send, recv alloc.Block, s *alloc.Stream) (took time.Duration, err error) {
	var w *comm.Work
	start := time.Now()
	for range inABurst {
		if w, err = c.AllGather(ctx, send, recv, s); err != nil {
			return 0, err
		}
	}
	return time.Since(start) / inABurst, w.Wait(ctx)
}

// warmHeap touches the memory that Go will hand out, as any long run has. A first touch is a page fault.
func warmHeap() {
	for range 4096 {
		runtime.KeepAlive(bytes.Repeat([]byte{1}, 4096))
	}
	runtime.GC()
}

// timeCalls has the ways take turns, on the same blocks. Ours are each on an adopted communicator, and NCCL's own on the first of those.
func (m machine) timeCalls(ctx context.Context, ids []nccl.UniqueID, rank int) (result cost, err error) {
	mem, err := m.open(rank)
	if err != nil {
		return result, err
	}
	defer func() { err = errors.Join(err, mem.Close()) }()
	s, streamErr := mem.NewStream()
	send, sendErr := mem.Alloc(small, s)
	recv, recvErr := mem.Alloc(ranks*small, s)
	if err := errors.Join(streamErr, sendErr, recvErr); err != nil {
		return result, err
	}
	var bares [2]*bare
	var comms [2]*comm.Comm
	for i, option := range []comm.Option{nil, comm.Inline()} {
		if bares[i], err = m.newBare(mem, ids[i], rank); err != nil {
			return result, err
		}
		if comms[i], err = m.lib.Adopt(ctx, mem.Hooks, bares[i].handle, comm.WithTimeout(30*time.Second), option); err != nil {
			return result, err
		}
	}
	warmHeap()
	for i := range (warmUp + bursts) * ways {
		var took time.Duration
		way := i % ways
		if way < group {
			took, err = bares[0].burst(ctx, send, recv, s, way == ordered)
		} else {
			took, err = burst(ctx, comms[way-group], send, recv, s)
		}
		if err != nil {
			return result, err
		}
		if i >= warmUp*ways {
			result[way] = append(result[way], took)
		}
	}
	for i, c := range comms {
		if err := c.Close(ctx); err != nil {
			return result, err
		}
		err = errors.Join(err, bares[i].close())
	}
	return result, err
}
