// Package session is an allocator as C sees it: blocks are addresses, streams and
// communicators are the driver's and NCCL's handles, and the rest have numbers.
package session

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/ipc"
	"github.com/segalloc/segalloc/streamalloc"
)

// ID names a session, a pool or a graph. None is zero, and none is used twice.
type ID uint64

var lastID atomic.Uint64

func newID() ID { return ID(lastID.Add(1)) }

// Session is one open device. It is safe for concurrent use.
type Session struct {
	*streamalloc.Allocator
	Memory *segalloc.Memory

	id     ID
	closed atomic.Bool

	graphs         index[ID, *alloc.Graph]
	failedCaptures index[ID, *alloc.Graph] // whose BeginCapture failed, so that the caller cannot close them
	comms          index[nccl.Handle, *attachment]
	pools          index[ID, *alloc.Pool]
	poolIDs        index[string, ID] // by name

	exporter *ipc.Exporter
	imports  index[device.Ptr, *ipc.Mapping]

	stackFunctions atomic.Pointer[StackFunctions] // It is nil until stacks are first recorded.

	changing sync.Mutex // held by Attach and Close
	naming   sync.Mutex // held by NewPool
}

// Table holds the open sessions. The zero value is empty.
type Table struct {
	open      index[ID, *Session]
	lastOwner atomic.Pointer[Session] // of a block that Free was given
}

// Open opens a device, with settings as for [alloc.WithConf].
func (t *Table) Open(backend segalloc.Backend, ordinal int, settings string) (ID, error) {
	var options []alloc.Option
	if settings != "" { // even an empty string would reset some of the environment's
		options = append(options, alloc.WithConf(settings))
	}
	mem, err := segalloc.Open(backend, ordinal, options...)
	if err != nil {
		return 0, err
	}
	s := &Session{Allocator: streamalloc.New(mem.Allocator), Memory: mem, id: newID(), exporter: ipc.NewExporter(mem.Allocator)}
	t.open.put(s.id, s)
	return s.id, nil
}

// Find returns an open session.
func (t *Table) Find(id ID) (*Session, error) {
	if s := t.lastOwner.Load(); s != nil && s.id == id && !s.closed.Load() {
		return s, nil
	}
	if s := t.open.get(id); s != nil {
		return s, nil
	}
	return nil, invalid("allocator %d is not open", id)
}

// Close closes a session. If its device has to stay open, so does it,
// and if waiting can cure that, the error matches [ErrUnfinished].
func (t *Table) Close(id ID) error {
	s, err := t.Find(id)
	if err != nil {
		return err
	}
	s.changing.Lock()
	defer s.changing.Unlock()
	if _, err := t.Find(id); err != nil { // another Close was first
		return err
	}
	// The communicators end first, so that one that is stuck can still be unlocked and aborted.
	detachErr := s.Memory.Hooks.Close(context.Background())
	for _, a := range s.comms.now() {
		if !a.ended() {
			return unfinished(detachErr)
		}
	}
	// The exporter ends next, or the allocator would wait for other processes to unimport its blocks. Their mappings keep the memory.
	exportErr := s.exporter.Close()
	err = s.Memory.Close()
	if errors.Is(err, alloc.ErrBusy) {
		return unfinished(errors.Join(detachErr, exportErr, err))
	}
	if _, open := s.Memory.Device().Available(); err == nil || errors.Is(open, device.ErrClosed) {
		s.closed.Store(true)
		t.open.remove(id, s)
		for _, m := range s.imports.now() { // The device has unmapped them, but their owners still hold the blocks.
			err = errors.Join(err, m.Close())
		}
	}
	return finalError(errors.Join(detachErr, exportErr, err), alloc.ErrCorrupt, alloc.ErrLeak)
}

// Dump writes one snapshot of several sessions.
func (t *Table) Dump(ids []ID, path string) error {
	if path == "" {
		return invalid("the path is empty")
	}
	var all segalloc.Devices
	seen := map[int]bool{}
	for _, id := range ids {
		s, err := t.Find(id)
		if err != nil {
			return err
		}
		ordinal := s.Memory.Device().Info().Ordinal
		if seen[ordinal] {
			return invalid("a snapshot cannot hold device %d twice", ordinal)
		}
		all, seen[ordinal] = append(all, s.Memory), true
	}
	return all.Dump(path)
}

// StackFunctions are the addresses of the C functions that capture, resolve and release stacks.
type StackFunctions [3]uintptr

// SetStackFunctions refuses other functions than the session's first. Blocks and events keep the
// handles that the first functions captured, and a dump would pass those handles to the later ones.
func (s *Session) SetStackFunctions(f StackFunctions) error {
	s.stackFunctions.CompareAndSwap(nil, &f)
	if *s.stackFunctions.Load() != f {
		return invalid("the allocator has had another source of stacks")
	}
	return nil
}

// AllowPeer lets another GPU use the memory.
func (s *Session) AllowPeer(ordinal int) error {
	gpu, err := asGPU(s.Memory.Device())
	if err != nil {
		return err
	}
	return gpu.AllowPeer(ordinal)
}

func asGPU(dev device.Device) (*cuda.Device, error) {
	if gpu, ok := dev.(*cuda.Device); ok {
		return gpu, nil
	}
	return nil, invalid("%v is not a GPU", dev.Info())
}

func (s *Session) withTimeout() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), s.Memory.Timeout())
}
