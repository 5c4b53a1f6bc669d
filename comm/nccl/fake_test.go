package nccl

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"sync"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/element"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/hooks"
)

const errSystem result = 2

// simGPU is a simulated device that passes for a GPU.
type simGPU struct{ *sim.Device }

func (simGPU) Do(f func() error) error { return f() }

func (g simGPU) Bind(f func(device.Orderer) error) error { return device.Bind(g.Device, f) }

func newHooks(t *testing.T) *hooks.Hooks { return newHooksOn(t, sim.Config{}) }

func newHooksOn(t *testing.T, config sim.Config) *hooks.Hooks {
	dev, err := sim.Open(config)
	require.NoError(t, err)
	a, err := alloc.New(simGPU{dev})
	require.NoError(t, err)
	h := hooks.New(a)
	t.Cleanup(func() {
		_ = h.Close(context.Background()) // it repeats failures that the test has caused
		assert.NoError(t, a.Close())
		assert.Zero(t, dev.Usage())
	})
	return h
}

// fakeNCCL has NCCL's rules on handles, calls in progress, and ranks that share a process.
type fakeNCCL struct {
	*Library
	t *testing.T

	mu      sync.Mutex
	changed *sync.Cond
	calls   []string
	comms   map[Handle]*fakeComm
	records map[device.Ptr]device.Size // the registrations
	results map[string]result          // by the first word of a call
	polls   int                        // how often a call stays in progress; negative for ever
	noCache bool                       // registration is switched off
	stall   chan struct{}              // if not nil, set-up waits for it
	base    device.Ptr                 // if not 0, calls show their buffers' offsets from it
	buffers []device.Ptr               // that operations were given

	peers func(rank int, o *offer) // if not nil, it changes what the other ranks offer

	grouping bool   // a group of calls is open
	grouped  Handle // the communicator of its last call
}

type fakeComm struct {
	rank, size, device int32
	blocking           bool
	pending            int // polls until the call in progress ends
	state              result
	revoked, gone      bool
}

func newFake(t *testing.T, version Version) *fakeNCCL {
	f := &fakeNCCL{t: t, comms: map[Handle]*fakeComm{}, results: map[string]result{}, records: map[device.Ptr]device.Size{}, polls: 2}
	f.changed = sync.NewCond(&f.mu)
	text := func(s string) *byte { return &[]byte(s + "\x00")[0] }
	query := func(field func(*fakeComm) int32) func(Handle, *int32) result {
		return func(h Handle, out *int32) result {
			return f.on(h, func(c *fakeComm) result { *out = field(c); return success })
		}
	}
	a := &api{
		errorString: func(result) *byte { return text("unhandled system error") },
		lastError:   func(Handle) *byte { return text("socket closed") },
		uniqueID:    func(id *rawID) result { copy(id.bytes[:], rand.Text()); id.bytes[127] = 1; return success },
		initRank:    f.initRank,
		size:        query(func(c *fakeComm) int32 { return c.size }),
		rank:        query(func(c *fakeComm) int32 { return c.rank }),
		device:      query(func(c *fakeComm) int32 { return c.device }),
		asyncError:  f.asyncError,
		register: func(h Handle, p device.Ptr, size device.Size, out *hooks.Handle) result {
			if !f.noCache {
				*out = hooks.Handle(p)
				f.locked(func() { f.records[p] = size })
			}
			return f.call(h, false, "register", size)
		},
		deregister: func(h Handle, record hooks.Handle) result {
			f.locked(func() { delete(f.records, device.Ptr(record)) })
			return f.call(h, false, "deregister")
		},
		allGather: func(send, recv device.Ptr, count uintptr, dataType int32, h Handle, s device.StreamID) result {
			return f.call(h, true, f.placed("gather", s, send, recv), count, dataType)
		},
		allReduce: func(send, recv device.Ptr, count uintptr, dataType, op int32, h Handle, s device.StreamID) result {
			return f.call(h, true, f.placed("reduce", s, send, recv), count, dataType, op)
		},
		reduceScatter: func(send, recv device.Ptr, count uintptr, dataType, op int32, h Handle, s device.StreamID) result {
			return f.call(h, true, f.placed("scatter", s, send, recv), count, dataType, op)
		},
		broadcast: func(send, recv device.Ptr, count uintptr, dataType, root int32, h Handle, s device.StreamID) result {
			return f.call(h, true, f.placed("broadcast", s, send, recv), count, dataType, root)
		},
		reduce: func(send, recv device.Ptr, count uintptr, dataType, op, root int32, h Handle, s device.StreamID) result {
			return f.call(h, true, f.placed("rooted", s, send, recv), count, dataType, op, root)
		},
		send: func(p device.Ptr, count uintptr, dataType, peer int32, h Handle, s device.StreamID) result {
			return f.call(h, true, f.placed("send", s, p), count, dataType, peer)
		},
		recv: func(p device.Ptr, count uintptr, dataType, peer int32, h Handle, s device.StreamID) result {
			return f.call(h, true, f.placed("recv", s, p), count, dataType, peer)
		},
		createScaledSum: func(op *int32, scalar *byte, dataType, residence int32, h Handle) result {
			*op = 77
			return f.call(h, false, "scale", element.At(unsafe.Slice(scalar, 8), comm.DataType(dataType), 0), residence)
		},
		destroyReduction: func(op int32, h Handle) result { return f.call(h, false, "unscale", op) },
		groupStart: func() result {
			f.locked(func() { f.calls, f.grouping = append(f.calls, "("), true })
			return success
		},
		groupEnd: func() result {
			f.locked(func() { f.grouping = false })
			return f.call(f.grouped, true, ")")
		},
		abort:   func(h Handle) result { return f.end(h, "abort") },
		destroy: func(h Handle) result { return f.end(h, "destroy") },
	}
	if version >= RevokeVersion {
		a.revoke = f.revoke
	}
	f.Library = newLibrary(a, "fake", version)
	f.gather = f.peersLikeThis
	return f
}

// peersLikeThis stands in for the other ranks at set-up. Each offers the same as this one, from a process of its own.
func (f *fakeNCCL) peersLikeThis(_ context.Context, e *engine, mine []byte) (all [][]byte, _ error) {
	for rank := range e.size {
		var o offer
		_, err := binary.Decode(mine, binary.LittleEndian, &o)
		require.NoError(f.t, err)
		if rank != e.rank {
			o.Process = identityOf(fmt.Sprint(rank))
			if f.peers != nil {
				f.peers(rank, &o)
			}
		}
		theirs, err := binary.Append(nil, binary.LittleEndian, o)
		require.NoError(f.t, err)
		all = append(all, theirs)
	}
	return all, nil
}

// recordOf returns the address of the registration that holds p, or 0.
func (f *fakeNCCL) recordOf(p device.Ptr) (found device.Ptr) {
	f.locked(func() {
		for addr, size := range f.records {
			if addr <= p && p < addr.Add(size) {
				found = addr
			}
		}
	})
	return found
}

func (f *fakeNCCL) locked(edit func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	edit()
}

// placed adds the buffers to the name of a call, as in "gather@8@0".
func (f *fakeNCCL) placed(name string, s device.StreamID, buffers ...device.Ptr) string {
	assert.NotZero(f.t, s, "%s on the default stream", name)
	f.locked(func() { f.buffers = append(f.buffers, buffers...) })
	for _, p := range buffers {
		if f.base != 0 && p == 0 {
			name += "@null"
		} else if f.base != 0 {
			name += fmt.Sprint("@", int(p-f.base))
		}
	}
	return name
}

func (f *fakeNCCL) script() (calls []string) {
	f.locked(func() { calls, f.calls = f.calls, nil })
	return calls
}

func (f *fakeNCCL) on(h Handle, body func(*fakeComm) result) (r result) {
	f.locked(func() {
		assert.False(f.t, f.comms[h].gone, "a call on a destroyed communicator")
		r = body(f.comms[h])
	})
	return r
}

func (f *fakeNCCL) initRank(out *Handle, size int32, id rawID, rank int32, cfg *config) result {
	assert.EqualValues(f.t, 1, id.bytes[127])
	if f.stall != nil {
		<-f.stall
	}
	f.locked(func() {
		*out = Handle(len(f.comms) + 1)
		f.comms[*out] = &fakeComm{rank: rank, size: size, blocking: cfg.blocking == 1}
	})
	return f.call(*out, true, "init", cfg.blocking)
}

func (f *fakeNCCL) call(h Handle, background bool, name string, args ...any) result {
	return f.on(h, func(c *fakeComm) result {
		assert.Zero(f.t, c.pending, "%s while a call is in progress", name)
		if len(args) > 0 {
			f.calls = append(f.calls, fmt.Sprint(name, args))
		} else {
			f.calls = append(f.calls, name)
		}
		if f.grouping {
			f.grouped = h
		} else if background && !c.blocking {
			c.pending, c.state = f.polls, f.results[name]
			return inProgress
		}
		return f.results[name]
	})
}

func (f *fakeNCCL) asyncError(h Handle, out *result) result {
	return f.on(h, func(c *fakeComm) result {
		if *out = c.state; c.pending != 0 {
			*out = inProgress
			c.pending--
		}
		return success
	})
}

// revoke returns only once every rank in the process has been revoked.
func (f *fakeNCCL) revoke(h Handle, _ int32) result {
	return f.on(h, func(c *fakeComm) result {
		f.calls, c.revoked = append(f.calls, "revoke"), true
		f.changed.Broadcast()
		for _, other := range f.comms {
			for !other.revoked {
				f.changed.Wait()
			}
		}
		return success
	})
}

func (f *fakeNCCL) end(h Handle, name string) result {
	return f.on(h, func(c *fakeComm) result {
		f.calls, c.gone = append(f.calls, name), true
		return success
	})
}
