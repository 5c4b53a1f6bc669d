package nccl

import (
	"context"

	"golang.org/x/sys/unix"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
)

// window is an ncclWindow_t.
type window uintptr

// symmetricWindow is NCCL_WIN_COLL_SYMMETRIC: in each collective, every rank passes the same window and offset.
const symmetricWindow = 1

func (e *engine) Register(seg alloc.Segment) (hooks.Handle, error) {
	h, err := e.register(seg.Addr, seg.Size)
	if err == nil {
		e.segments[h] = seg.Addr
	}
	return h, err
}

func (e *engine) registerSpan(segments []alloc.Segment) (hooks.Handle, error) {
	start, last := segments[0].Addr, segments[len(segments)-1]
	return e.register(start, device.Size(last.Addr.Add(last.Size)-start))
}

func (e *engine) register(addr device.Ptr, size device.Size) (hooks.Handle, error) {
	var h hooks.Handle // It stays null where NCCL has registration switched off.
	err := e.call(context.Background(), "ncclCommRegister", func() result { return e.api.register(e.handle, addr, size, &h) })
	return h, err
}

// longestSpan returns how many pages NCCL can pass to a peer as one registration. NCCL has a limit of its own, and opens a file
// descriptor for each page at once. With more, this rank alone would fall back to unregistered memory, and the ranks would hang.
func longestSpan() int {
	const ncclLimit, descriptorsPerPage = 8192, 4 // The rest of the descriptors are the program's, and those of the peers' spans.
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // It fails only for an unknown resource.
	return int(min(limit.Cur/descriptorsPerPage, ncclLimit))
}

// registerWindow ignores the end of ctx, as Launch does.
func (e *engine) registerWindow(_ context.Context, seg alloc.Segment) (bool, error) {
	if e.windows[seg.Addr] != 0 {
		return true, nil
	}
	w := new(window) // It stays null where NCCL has no windows for this communicator.
	err := e.call(context.Background(), "ncclCommWindowRegister", func() result {
		return e.api.registerWindow(e.handle, seg.Addr, seg.Size, w, symmetricWindow)
	})
	if err == nil { // On a non-blocking communicator, the call can say that it has worked before it has written the window.
		err = e.Settle()
	}
	if err != nil || *w == 0 {
		return false, err
	}
	e.windows[seg.Addr] = *w
	return true, nil
}

func (e *engine) Deregister(h hooks.Handle) error {
	if err := e.deregisterWindow(e.segments[h]); err != nil || h == 0 {
		return err
	}
	err := e.call(context.Background(), "ncclCommDeregister", func() result { return e.api.deregister(e.handle, h) })
	if err == nil {
		delete(e.segments, h)
	}
	return err
}

// deregisterWindow ends the window at an address, if there is one. That needs nothing of the other ranks.
func (e *engine) deregisterWindow(addr device.Ptr) error {
	w := e.windows[addr]
	if w == 0 {
		return nil
	}
	err := e.call(context.Background(), "ncclCommWindowDeregister", func() result { return e.api.deregisterWindow(e.handle, w) })
	if err == nil {
		delete(e.windows, addr)
	}
	return err
}
