// Allgather shows segments being registered and deregistered around an all-gather.
//
// It allocates, creates communicators, allocates more, all-gathers, checks the
// bytes, empties the cache and aborts, printing events as they happen. It uses
// NCCL on a GPU, and local ranks in host memory without one.
//
// To see NCCL use the registrations, run it with NCCL_DEBUG=INFO,
// NCCL_DEBUG_SUBSYS=REG and NCCL_DEBUG_FILE=/dev/stdout.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"sync"
	"time"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/trace"
)

const chunk = 16 * device.MiB // what each rank sends

type rank struct {
	index            int
	mem              *segalloc.Memory
	stream           *alloc.Stream
	comm             *comm.Comm
	kept, send, recv alloc.Block
}

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	plan, err := choosePlan()
	if err == nil {
		err = run(ctx, plan, log.New(os.Stdout, "", 0))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "allgather:", err)
		os.Exit(1) //nolint:gocritic // the context ends with the process
	}
}

func run(ctx context.Context, p plan, out *log.Logger) (err error) {
	out.Println(p.description)
	var ranks []*rank
	var allHooks []*hooks.Hooks
	for i, ordinal := range p.ordinals {
		mem, openErr := segalloc.Open(p.backend, ordinal)
		if openErr != nil {
			return openErr
		}
		defer func() { err = errors.Join(err, mem.Close()) }()
		mem.Subscribe(func(e trace.Event) { out.Printf("  rank %d  %v", i, e) }, trace.SegmentAlloc, trace.SegmentFree)
		mem.Hooks.Observe(func(e hooks.Event) { out.Printf("  rank %d  %v", i, e) })
		ranks, allHooks = append(ranks, &rank{index: i, mem: mem}), append(allHooks, mem.Hooks)
	}

	// step runs f on every rank, side by side, as separate processes would.
	step := func(title string, f func(*rank) error) {
		if err != nil {
			return
		}
		out.Println(title)
		errs := make([]error, len(ranks))
		var wg sync.WaitGroup
		for i, r := range ranks {
			wg.Go(func() { errs[i] = f(r) })
		}
		wg.Wait()
		err = errors.Join(errs...)
	}
	create := sync.OnceValues(func() (comm.Ranks, error) { return p.create(ctx, allHooks) })

	step("1. Allocate, with no communicator yet", (*rank).allocateSend)
	step("2. Create the communicators: they are seeded with the segments there are", func(r *rank) error {
		comms, err := create()
		if err == nil {
			r.comm = comms[r.index]
		}
		return err
	})
	step("3. Allocate more: new segments are registered as they are made", (*rank).allocateRecv)
	step("4. All-gather, and check the bytes", func(r *rank) error { return r.gather(ctx, out) })
	step("5. Free and empty the cache: segments are deregistered, then unmapped", func(r *rank) error {
		return errors.Join(r.mem.Free(r.send), r.mem.Free(r.recv), r.mem.EmptyCache())
	})
	step("6. Abort: a communicator deregisters all that it still holds", func(r *rank) error {
		err := r.comm.Abort(ctx)
		stats := r.mem.Hooks.Stats()
		out.Printf("  rank %d  %d registrations, %d deregistrations", r.index, stats.Registrations, stats.Deregistrations)
		return err
	})
	step("7. Close", func(*rank) error { return nil }) // by the deferred calls
	return err
}

func (r *rank) allocateSend() (err error) {
	if r.stream, err = r.mem.NewStream(); err != nil {
		return err
	}
	if r.kept, err = r.mem.Alloc(device.KiB, r.stream); err != nil { // live until the end
		return err
	}
	if r.send, err = r.mem.Alloc(chunk, r.stream); err != nil {
		return err
	}
	return r.stream.Fill(r.send, byte('A'+r.index))
}

func (r *rank) allocateRecv() (err error) {
	r.recv, err = r.mem.Alloc(chunk*device.Size(r.comm.Size()), r.stream)
	return err
}

func (r *rank) gather(ctx context.Context, out *log.Logger) error {
	work, err := r.comm.AllGather(ctx, r.send, r.recv, r.stream)
	if err != nil {
		return err
	}
	if err := work.Wait(ctx); err != nil {
		return err
	}
	got := make([]byte, r.recv.Size())
	if err := r.stream.Download(ctx, got, r.recv); err != nil {
		return err
	}
	for peer := range r.comm.Size() {
		if !bytes.Equal(got[peer*int(chunk):][:chunk], bytes.Repeat([]byte{byte('A' + peer)}, int(chunk))) {
			return fmt.Errorf("rank %d got wrong bytes from rank %d", r.index, peer)
		}
	}
	out.Printf("  rank %d  all %v are right", r.index, r.recv.Size())
	return nil
}
