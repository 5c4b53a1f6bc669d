package alloc_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// pinSegment leaves one block of the given size in a larger segment of the default pool's.
func (r *rig) pinSegment(segment, block device.Size) {
	r.free(r.alloc(segment))
	r.alloc(block)
}

func (r *rig) freeBehindHungStream(b alloc.Block) {
	side := r.stream()
	r.hold(side)
	require.NoError(r.t, r.RecordStream(b, side))
	r.free(b)
}

// takeFromOutside maps memory behind the allocator's back.
func (r *rig) takeFromOutside(size device.Size) {
	p, err := r.dev.Map(size)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { assert.NoError(r.t, r.dev.Unmap(p)) })
}

func onTheDevice(others ...device.Process) alloc.Option {
	return alloc.WithProcesses(func(device.Info) ([]device.Process, error) { return others, nil })
}

// The device has 256 MiB.
func TestOOMReasons(t *testing.T) {
	limit := alloc.WithLimit(100 * MiB)
	outside := func(r *rig) { r.takeFromOutside(200 * MiB) }
	for name, c := range map[string]struct {
		option  alloc.Option
		prepare func(*rig)
		size    device.Size
		reason  alloc.Reason
		text    string
	}{
		"live blocks fill the limit":  {limit, func(r *rig) { r.alloc(90 * MiB) }, 20 * MiB, alloc.Full, "really full; 90 MiB live, 0 B cached"},
		"live blocks fill the device": {nil, func(r *rig) { r.alloc(250 * MiB) }, 20 * MiB, alloc.Full, "has 6 MiB free of 256 MiB"},
		"more than the device has":    {nil, outside, 300 * MiB, alloc.Full, ""},
		"the largest size":            {nil, outside, math.MaxInt64, alloc.Full, "8.00 EiB: really full"},

		"a small block pins a segment": {limit, func(r *rig) { r.pinSegment(80*MiB, 2*MiB) }, 90 * MiB, alloc.Fragmented, "(2 MiB) pins a segment of 80 MiB"},
		"the holes would not do":       {limit, func(r *rig) { r.pinSegment(80*MiB, 12*MiB) }, 90 * MiB, alloc.Full, ""},
		"holes smaller than a segment": {limit, func(r *rig) {
			for range 5 {
				r.pinSegment(20*MiB, 17*MiB)
			}
		}, 6 * MiB, alloc.Fragmented, "15 MiB cached"},
		"cached on another stream": {limit, func(r *rig) {
			side := r.stream()
			r.free(r.allocOn(100*MiB, side))
			r.allocOn(2*MiB, side)
		}, 20 * MiB, alloc.Fragmented, ""},

		"a free waits for a stream": {limit, func(r *rig) { r.freeBehindHungStream(r.alloc(90 * MiB)) }, 20 * MiB, alloc.PendingFrees, "90 MiB waiting to be freed"},
		"a segment waits for its own": {limit, func(r *rig) {
			side := r.stream()
			r.hold(side)
			r.free(r.allocOn(90*MiB, side))
		}, 20 * MiB, alloc.PendingFrees, "gave up waiting for stream 0x1"},
		"that free would not do": {limit, func(r *rig) {
			r.alloc(80 * MiB)
			r.freeBehindHungStream(r.alloc(12 * MiB))
		}, 30 * MiB, alloc.Full, ""},

		"another pool's cache":  {limit, func(r *rig) { r.free(r.allocFrom(r.namedPool("kv"), 90*MiB)) }, 20 * MiB, alloc.OtherPools, `("kv" has 90 MiB, of which 0 B live)`},
		"another pool's blocks": {limit, func(r *rig) { r.allocFrom(r.namedPool("kv"), 90*MiB) }, 20 * MiB, alloc.OtherPools, "of which 90 MiB live"},
		"that pool would not do": {limit, func(r *rig) {
			r.allocFrom(r.namedPool("kv"), KiB)
			r.alloc(90 * MiB)
		}, 20 * MiB, alloc.Full, ""},
		"fragments beside a busy pool": {limit, func(r *rig) {
			r.allocFrom(r.namedPool("weights"), 60*MiB)
			r.pinSegment(30*MiB, 2*MiB)
		}, 30 * MiB, alloc.Fragmented, ""},
		"a paused pool holds nothing": {limit, func(r *rig) {
			kv := r.namedPool("kv")
			r.allocFrom(kv, 90*MiB)
			require.NoError(t, kv.Pause(t.Context(), alloc.DiscardContents))
			r.alloc(90 * MiB)
		}, 20 * MiB, alloc.Full, "90 MiB live, 0 B cached"},

		"processes by name": {
			onTheDevice(device.Process{PID: 7, Used: 50 * MiB}, device.Process{PID: 8, Name: "python", Used: 150 * MiB}), outside,
			60 * MiB, alloc.OtherProcesses, "taken by other processes (process 8 python has 150 MiB; process 7 has 50 MiB)",
		},
		"nobody to ask": {nil, outside, 60 * MiB, alloc.OtherProcesses, "or libraries (200 MiB is in use outside this allocator)"},
		"asking fails": {
			alloc.WithProcesses(func(device.Info) ([]device.Process, error) { return nil, errInjected }), outside,
			60 * MiB, alloc.OtherProcesses, "or libraries",
		},
		"there are none":        {onTheDevice(), outside, 60 * MiB, alloc.Full, ""},
		"the limit comes first": {alloc.WithLimit(40 * MiB), outside, 60 * MiB, alloc.Full, ""},
		"only a context": {nil, func(r *rig) {
			r.takeFromOutside(4 * MiB)
			r.alloc(240 * MiB)
		}, 14 * MiB, alloc.Full, ""},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRigOf(t, 256*MiB, torch, shortWaits, c.option)
			c.prepare(r)
			oom := r.oom(c.size)
			assert.Equal(t, c.reason, oom.Reason, oom.Error())
			assert.ErrorContains(t, oom, c.text)
			assert.False(t, oom.PoolLimit)
			assert.Equal(t, oom.Reserved, oom.Allocated+oom.Pending+oom.Cached)
		})
	}
}

func TestPinningBlocksAreNamedByLabelAndStack(t *testing.T) {
	r := newRig(t, torch, alloc.WithStacks(), alloc.WithLimit(200*MiB))
	var large []alloc.Block
	for size := 20 * MiB; size <= 30*MiB; size += 2 * MiB {
		large = append(large, r.alloc(size))
	}
	var last alloc.Block
	for _, b := range large {
		r.free(b)
		rest := r.alloc(b.Size() - 2*MiB)
		var err error
		last, err = r.Alloc(2*MiB, nil)
		require.NoError(t, err)
		defer r.free(last)
		large = append(large, rest)
	}
	r.free(large[6:]...)
	require.NoError(t, r.SetLabel(last, "step counter"))

	oom := r.oom(100 * MiB)
	require.Len(t, oom.Pinning, 6)
	assert.Equal(t, last.Ptr(), oom.Pinning[0].Ptr, "the emptiest segment comes first")
	assert.Regexp(t, `fragmented \(block 0x\w+ \(2 MiB\) "step counter" from \S+TestPinningBlocksAreNamedByLabelAndStack \(\S+explain_test.go:\d+\) pins a segment of 30 MiB; .*; 2 more\)`, oom.Error())
}

func TestTheObserverSeesOnlyWhatTheHandlerCouldNotMend(t *testing.T) {
	var r *rig
	var spare *alloc.Scope
	var seen []*alloc.OOMError
	r = newRig(t, torch, alloc.WithLimit(40*MiB),
		alloc.WithOOMHandler(func(*alloc.OOMError) bool { return spare.Free() == nil }),
		alloc.WithOOMObserver(func(e *alloc.OOMError, snap *snapshot.Snapshot) {
			seen = append(seen, e)
			r.free(r.alloc(0)) // no lock is held
			last := snap.Traces[0].Events[len(snap.Traces[0].Events)-1]
			assert.Equal(t, []any{trace.OOM, 20 * MiB, "default", "late"}, []any{last.Action, last.Size, last.Pool, last.Label})
			assert.Equal(t, 30*MiB, snap.Segments[0].Size)
		}))
	r.RecordHistory(10)
	spare = r.NewScope("spare")
	require.NoError(t, errOf(spare.Alloc(20*MiB, nil)))
	r.alloc(30 * MiB)
	assert.Empty(t, seen)
	_, err := r.NewScope("late").Alloc(20*MiB, nil)
	require.Len(t, seen, 1)
	assert.Same(t, err, seen[0])
}

func TestOOMInPinnedMemory(t *testing.T) {
	r := newRig(t, torch)
	r.alloc(64 * MiB)
	require.NoError(t, r.HostPool().SetLimit(32*MiB))
	r.allocFrom(r.HostPool(), 32*MiB)
	assert.EqualError(t, r.oomFrom(r.HostPool(), 16*MiB),
		`out of memory on sim:0: cannot allocate 16 MiB in pool "pinned-host" under the pool's limit of 32 MiB: really full; 32 MiB live, 0 B cached`)
	assert.Zero(t, r.Stats().OOMs)
}
