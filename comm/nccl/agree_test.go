package nccl

import (
	"context"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/inprocess"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/poll"
)

// hostGPU is CPU memory that passes for a GPU. It remembers its newest stream, since NCCL's calls are given only a stream's ID.
type hostGPU struct {
	*host.Device
	newest *atomic.Pointer[device.Stream]
}

func (hostGPU) Do(f func() error) error { return f() }

func (g hostGPU) Bind(f func(device.Orderer) error) error { return device.Bind(g.Device, f) }

func (g hostGPU) NewStream() (device.Stream, error) {
	s, err := g.Device.NewStream()
	g.newest.Store(&s)
	return s, err
}

// createPair makes two ranks whose set-up really gathers their bytes, and returns their errors. It passes what rank 1 sends to alter.
func createPair(t *testing.T, alter func(sent []byte), options [2]comm.Option) ([]*process, error) {
	all, wires := newProcesses(t, 2), [2]chan []byte{make(chan []byte, 1), make(chan []byte, 1)}
	for rank, p := range all {
		dev, err := host.Open(host.Config{})
		require.NoError(t, err)
		gpu := hostGPU{dev, new(atomic.Pointer[device.Stream])}
		a, err := alloc.New(gpu)
		require.NoError(t, err)
		p.hooks, p.gather = hooks.New(a), gatherBytes
		t.Cleanup(func() {
			_ = p.hooks.Close(context.Background()) // It repeats failures that the test has caused.
			assert.NoError(t, a.Close())
		})
		p.api.allGather = func(_, recv device.Ptr, count uintptr, _ int32, _ Handle, _ device.StreamID) result {
			both, err := dev.Bytes(recv, 2*device.Size(count))
			assert.NoError(t, errors.Join(err, (*gpu.newest.Load()).Synchronize(t.Context())))
			sent := slices.Clone(both[rank*int(count):][:count])
			if rank == 1 {
				alter(sent)
			}
			wires[rank] <- sent
			copy(both[(1-rank)*int(count):], <-wires[1-rank])
			return success
		}
	}
	id, err := all[0].NewUniqueID()
	require.NoError(t, err)
	errs := make([]error, 2)
	each(t, all, func(rank int, p *process) error {
		p.comm, errs[rank] = p.Create(t.Context(), p.hooks, id, rank, 2, options[rank])
		return nil
	})
	return all, errors.Join(errs...)
}

func TestOneRankThatRegistersNothingIsEnough(t *testing.T) {
	all, err := createPair(t, func([]byte) {}, [2]comm.Option{nil, comm.NoRegistration()})
	require.NoError(t, err)
	block(t, all[0].hooks)
	assert.Equal(t, comm.RegisterNothing, all[0].comm.Registration())
	assert.Empty(t, all[0].comm.Segments())
}

func TestWrongBytesAreNotTakenForAnOffer(t *testing.T) {
	all, err := createPair(t, func(sent []byte) { clear(sent) }, [2]comm.Option{})
	assert.ErrorContains(t, err, "rank 1 has given up")
	assert.Contains(t, all[0].script(), "abort")
	if c := all[1].comm; c != nil {
		assert.ErrorIs(t, c.Err(), comm.ErrAborted, "a rank that has finished its set-up hears of it")
	}
}

func TestRanksMustAgreeOnCopyEngines(t *testing.T) {
	f := newFake(t, SpanVersion)
	f.peers = func(_ int, o *offer) { o.CopyEngines = false }
	id, err := f.NewUniqueID()
	require.NoError(t, err)
	_, err = f.Create(t.Context(), newHooks(t), id, 0, 2, comm.CopyEngines())
	assert.ErrorContains(t, err, "only one of ranks 0 and 1 has comm.CopyEngines")
}

func TestAThreadWhoseSetUpFailsFreesTheOthers(t *testing.T) {
	f, good, bad, errFull := newFake(t, RevokeVersion), newHooks(t), newHooks(t), errors.New("the GPU is full")
	setUpTogether(f, f)
	f.gather = gatherBytes
	f.api.allGather = func(_, _ device.Ptr, _ uintptr, _ int32, h Handle, _ device.StreamID) result {
		return f.on(h, func(c *fakeComm) result { // The first collective waits for its peer, until its own revoke.
			for !c.revoked {
				f.changed.Wait()
			}
			return success
		})
	}
	bad.Allocator().Device().(simGPU).Intercept(func(c sim.Call) error {
		if c.Op == sim.OpMap {
			return errFull
		}
		return nil
	})
	id, err := f.NewUniqueID()
	require.NoError(t, err)
	each(t, []*process{{hooks: good}, {hooks: bad}}, func(rank int, p *process) error {
		_, err := f.Create(t.Context(), p.hooks, id, rank, 2)
		assert.ErrorIs(t, err, errFull)
		return nil
	})
	assert.NoError(t, poll.For(10*time.Second, func() (bool, error) { return good.Allocator().Device().(simGPU).Usage() == sim.Usage{}, nil }))
}

func TestAnAbortFlagDoesNotVouchForAPeerOnTheMachineThatLacksIt(t *testing.T) {
	for machine, vouches := range map[string]bool{"this": false, "another": true} {
		f, h := newFake(t, RevokeVersion), newHooks(t)
		e, err := f.newEngine(h)
		require.NoError(t, err)
		e.size, e.abortFlag = 2, openTestFlags(t, 1)[0]
		links, theirs := inprocess.Links(2), f.newOffer(device.Info{})
		if machine == "another" {
			theirs.Machine = identityOf(machine)
		}
		go func() {
			_, err := (&engine{rank: 1, member: 1, size: 2}).exchangeOffers(t.Context(), theirs, comm.EngineOptions{Link: links[1]})
			assert.NoError(t, err)
		}()
		require.NoError(t, e.agree(t.Context(), h, UniqueID{}, comm.EngineOptions{Link: links[0]}))
		assert.False(t, e.Features().OneMachine)
		assert.Equal(t, vouches, e.Features().PeersStopped != nil, machine)
	}
}

// The ranks share no abort flag, and the application gives them no link. Rank 1's revoke ends rank 0's kernel.
func TestRanksOnSeveralMachinesMakeALinkOfTheirOwn(t *testing.T) {
	all, wires := newProcesses(t, 2), [2]chan []byte{make(chan []byte, 1), make(chan []byte, 1)}
	id, err := all[0].NewUniqueID()
	require.NoError(t, err)
	binary.NativeEndian.PutUint16(id[8:], unix.AF_INET)
	copy(id[12:], []byte{127, 0, 0, 1})
	each(t, all, func(rank int, p *process) (err error) {
		p.gather = func(_ context.Context, e *engine, mine []byte) ([][]byte, error) {
			if e.abortFlag != nil { // This is the exchange of offers.
				e.abortFlag.unlink()
				e.abortFlag.leave(false)
				e.abortFlag = nil
				mine, _ = binary.Append(nil, binary.LittleEndian, e.offerFor(p.hooks, comm.EngineOptions{}))
			}
			wires[rank] <- mine
			both := make([][]byte, 2)
			both[rank], both[1-rank] = mine, <-wires[1-rank]
			return both, nil
		}
		p.comm, err = p.Create(t.Context(), p.hooks, id, rank, 2, comm.WithMembers(4, 9))
		return err
	})
	b := block(t, all[0].hooks)
	require.NoError(t, finish(all[0].comm.AllReduce(t.Context(), b, b, comm.Int8, comm.Sum, nil)))
	assert.Equal(t, &comm.PeerError{Member: 9, Fault: true, Reason: "no more disk"}, failUnderWork(t, all))
}

func openTestFlags(t *testing.T, n int) (flags []*abortFlag) {
	path := t.TempDir() + "/" + flagPrefix + "test"
	for range n {
		a, err := openAbortFlagAt(path)
		require.NoError(t, err)
		flags = append(flags, a)
	}
	return flags
}

func TestAnAbortFlagTellsWhenEveryRankHasStoppedOrDied(t *testing.T) {
	ranks := openTestFlags(t, 3)
	ranks[0].leave(true)
	ranks[1].leave(false)
	assert.False(t, ranks[0].allStopped())
	ranks[2].leave(true)
	assert.True(t, ranks[0].allStopped())

	ranks = openTestFlags(t, 2)
	ranks[0].leave(true)
	ranks[1].close() // That is what the system does when a process is killed.
	assert.False(t, ranks[0].allStopped(), "its kernels may still run")
	ranks[0].unlockedSince = ranks[0].unlockedSince.Add(-exitTime)
	assert.True(t, ranks[0].allStopped())
}

func TestOnlyTheAbortFlagsOfKilledRanksAreRemoved(t *testing.T) {
	for name, c := range map[string]struct{ old, killed bool }{"alive": {old: true}, "new": {killed: true}, "stale": {true, true}} {
		a := openTestFlags(t, 1)[0]
		if c.killed {
			a.close()
		}
		if c.old {
			require.NoError(t, os.Chtimes(a.path, time.Time{}, time.Now().Add(-2*staleAge)))
		}
		removeStaleFlags(filepath.Dir(a.path))
		_, err := os.Stat(a.path)
		assert.Equal(t, name == "stale", err != nil, name)
	}
}

func TestAWindowGoesBeforeItsSegmentAndChangesTheCalls(t *testing.T) {
	for name, made := range map[string]window{"windows": 7, "NCCL has none": 0} {
		f, h := newFake(t, SpanVersion), newHooks(t)
		f.api.registerWindow = func(c Handle, _ device.Ptr, _ device.Size, w *window, flags int32) result {
			*w = made
			return f.call(c, true, "window", flags)
		}
		f.api.deregisterWindow = func(c Handle, w window) result { return f.call(c, false, "unwindow", w) }
		f.api.allToAll = func(_, _ device.Ptr, count uintptr, _ int32, c Handle, _ device.StreamID) result {
			return f.call(c, true, "all-to-all", count)
		}
		ranks, err := f.CreateAll(t.Context(), []*hooks.Hooks{h}, comm.CopyEngines())
		require.NoError(t, err)
		pool, err := h.Allocator().NewPool("lockstep", alloc.Lockstep())
		require.NoError(t, err)
		in, inErr := pool.Alloc(8, nil)
		out, outErr := pool.Alloc(8, nil)
		require.NoError(t, errors.Join(inErr, outErr))
		f.script()
		c := ranks[0]
		got, err := c.RegisterWindows(t.Context(), pool)
		require.NoError(t, errors.Join(err,
			finish(c.AllReduce(t.Context(), in, in, comm.Float32, comm.Average, nil)), finish(c.AllToAll(t.Context(), in, out, nil)), c.Close(t.Context())))
		assert.Equal(t, made != 0, got, name)
		assert.Equal(t, map[bool][]string{
			true:  {"window[1]", "scale[1 1]", "reduce[2 7 77]", "unscale[77]", "all-to-all[8]", "unwindow[7]", "deregister", "destroy"},
			false: {"window[1]", "reduce[2 7 4]", "all-to-all[8]", "deregister", "destroy"},
		}[got], f.script(), name)
	}
}
