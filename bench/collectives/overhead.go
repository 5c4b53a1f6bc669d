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
	"structs"
	"time"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/internal/dylib"
)

const (
	warmUp        = 2
	pairsOfBursts = 25
	inABurst      = 128 // calls
	small         = device.KiB
)

// cost is the host's time for one call, in each burst.
type cost struct{ own, ours, added []time.Duration }

func (c cost) print(layout string) {
	fmt.Printf("| %s | %.2f | %.2f | %.2f | %.2f to %.2f |\n", layout, microseconds(quantile(c.own, 0.5)), microseconds(quantile(c.ours, 0.5)),
		microseconds(quantile(c.added, 0.5)), microseconds(quantile(c.added, 0.25)), microseconds(quantile(c.added, 0.75)))
}

func (m machine) overhead(ctx context.Context) error {
	fmt.Printf("Microseconds of the host for one all-gather of %v: medians of %d bursts of %d calls.\n\n", small, pairsOfBursts, inABurst)
	fmt.Print("| ranks as | ncclAllGather | Comm.AllGather | added | its quartiles |\n|---|--:|--:|--:|--:|\n")
	for _, layout := range []string{"processes", "threads"} {
		id, err := m.lib.NewUniqueID()
		if err != nil {
			return err
		}
		peer := make(chan error, 1)
		go func() {
			text := hex.EncodeToString(id[:])
			if layout == "threads" {
				peer <- m.playPeer(ctx, text)
				return
			}
			cmd := exec.CommandContext(ctx, os.Args[0], "-peer", text)
			cmd.Stderr = os.Stderr
			peer <- cmd.Run()
		}()
		c, err := m.timeCalls(ctx, id, 0)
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
	id, err := hex.DecodeString(text)
	if err != nil || len(id) != len(nccl.UniqueID{}) {
		return errors.New("not a communicator's id")
	}
	_, err = m.timeCalls(ctx, nccl.UniqueID(id), 1)
	return err
}

// bare is a communicator made and called without package comm.
type bare struct {
	gpu                *cuda.Device
	handle             nccl.Handle
	allGather, destroy dylib.Func
}

func (m machine) newBare(mem *segalloc.Memory, id nccl.UniqueID, rank int) (*bare, error) {
	type byValue struct {
		_  structs.HostLayout
		id nccl.UniqueID
	}
	lib, err := dylib.Open(m.lib.Path())
	if err != nil {
		return nil, err
	}
	b := &bare{gpu: mem.Device().(*cuda.Device), allGather: lib.Find("ncclAllGather"), destroy: lib.Find("ncclCommDestroy")}
	var create func(c *nccl.Handle, size int32, id byValue, rank int32) int32
	if dylib.Bind(lib, &create, "ncclCommInitRank"); lib.Err() != nil {
		return nil, lib.Err()
	}
	return b, b.gpu.Do(func() error { return check(create(&b.handle, ranks, byValue{id: id}, int32(rank))) })
}

func check(result int32) error {
	if result != 0 {
		return fmt.Errorf("NCCL error %d", result)
	}
	return nil
}

// burst times NCCL's own call, with the context made current once for all of them.
func (b *bare) burst(ctx context.Context, send, recv alloc.Block, s *alloc.Stream) (took time.Duration, err error) {
	err = b.gpu.Do(func() (err error) {
		start := time.Now()
		for i := 0; i < inABurst && err == nil; i++ {
			err = check(b.allGather.Call(uintptr(send.Ptr()), uintptr(recv.Ptr()), uintptr(small), uintptr(comm.Uint8), uintptr(b.handle), uintptr(s.ID())))
		}
		took = time.Since(start) / inABurst
		return err
	})
	return took, errors.Join(err, s.Synchronize(ctx))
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

// timeCalls has the two kinds of call take turns, on one communicator and the same blocks.
func (m machine) timeCalls(ctx context.Context, id nccl.UniqueID, rank int) (result cost, err error) {
	mem, err := m.open(rank)
	if err != nil {
		return result, err
	}
	defer func() { err = errors.Join(err, mem.Close()) }()
	b, err := m.newBare(mem, id, rank)
	if err != nil {
		return result, err
	}
	c, adoptErr := m.lib.Adopt(ctx, mem.Hooks, b.handle, comm.WithTimeout(30*time.Second))
	s, streamErr := mem.NewStream()
	send, sendErr := mem.Alloc(small, s)
	recv, recvErr := mem.Alloc(ranks*small, s)
	if err := errors.Join(adoptErr, streamErr, sendErr, recvErr); err != nil {
		return result, err
	}
	warmHeap()
	for i := range warmUp + pairsOfBursts {
		own, ownErr := b.burst(ctx, send, recv, s)
		ours, err := burst(ctx, c, send, recv, s)
		if err := errors.Join(ownErr, err); err != nil {
			return result, err
		}
		if i >= warmUp {
			result = cost{append(result.own, own), append(result.ours, ours), append(result.added, ours-own)}
		}
	}
	if err := c.Close(ctx); err != nil {
		return result, err
	}
	return result, b.gpu.Do(func() error { return check(b.destroy.Call(uintptr(b.handle))) })
}
