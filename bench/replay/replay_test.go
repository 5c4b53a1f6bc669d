package replay_test

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/replay"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// recordings has what PyTorch 2.11 did on an H200.
var recordings = []struct {
	name                string
	ops                 int
	requested, reserved device.Size
}{
	{"gather-streams", 10322, 2426622144, 4982833152},
	{"gpt2-fixed", 34177, 13292217032, 14938013696},
	{"gpt2-varlen", 83245, 13292217032, 14547943424},
	{"llama-generate", 154715, 2299666688, 3032481792},
	{"llama-lora-recompute", 75035, 6318417568, 20791164928},
	{"moe-train", 28077, 11821128536, 13581156352},
	{"resnet50-multiscale", 46391, 6222096795, 8151629824},
}

var loaded = map[string]*replay.Workload{}

func recording(t testing.TB, name string) *replay.Workload {
	return recordingIn(t, name+".pickle.gz")
}

func recordingIn(t testing.TB, file string) *replay.Workload {
	if w := loaded[file]; w != nil {
		return w
	}
	if _, err := os.Stat("../traces"); errors.Is(err, fs.ErrNotExist) {
		t.Skip("the recordings are in the repository, and not in the module")
	}
	w, err := replay.ReadFile("../traces/"+file, replay.BusiestDevice)
	require.NoError(t, err)
	loaded[file] = w
	return w
}

func newPlayer(t testing.TB, w *replay.Workload, options ...alloc.Option) (*replay.Player, *segalloc.Memory) {
	m, err := segalloc.Open(segalloc.Sim, 0, options...)
	require.NoError(t, err)
	p, err := replay.NewPlayer(w, m.Allocator)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, errors.Join(p.Close(), m.Close())) })
	return p, m
}

func pass(t testing.TB, p *replay.Player) replay.Pass {
	result, err := p.Pass()
	require.NoError(t, err)
	return result
}

func TestRecordings(t *testing.T) {
	for _, r := range recordings {
		w := recording(t, r.name)
		assert.Equal(t, r.ops, w.Count, r.name)
		assert.Equal(t, r.requested, w.PeakRequested, r.name)
		assert.Equal(t, r.reserved, w.RecordedPeak, r.name)
		assert.Empty(t, w.Notes, r.name)

		torch, m := newPlayer(t, w, alloc.WithPolicy(alloc.Torch))
		got := pass(t, torch)
		assert.Equal(t, r.reserved, got.PeakReserved, r.name)
		assert.EqualValues(t, w.RecordedMaps, got.SegmentsCreated, r.name)
		assert.EqualValues(t, w.RecordedLateMaps, got.SegmentsCreatedLate, r.name)
		assert.Equal(t, r.requested, m.Stats().RequestedBytes.All.Peak, r.name)
		assert.Zero(t, m.Stats().Active.All.Current, "a pass frees what is left")
	}
}

func BenchmarkWarmReplay(b *testing.B) {
	for _, r := range recordings {
		w := recording(b, r.name)
		for _, policy := range []alloc.Policy{alloc.Lean, alloc.Torch} {
			b.Run(r.name+"/"+policy.String(), func(b *testing.B) {
				p, _ := newPlayer(b, w, alloc.WithPolicy(policy))
				for range 40 { // until lean has settled
					if pass(b, p).SegmentsCreated == 0 {
						break
					}
				}
				var total float64
				for b.Loop() {
					total += pass(b, p).NsPerOp
				}
				b.ReportMetric(total/float64(b.N), "ns/op")
			})
		}
	}
}

func TestLateMapsAreThoseOfTheSecondHalf(t *testing.T) {
	w := &replay.Workload{Streams: 1, Slots: 5, Count: 5}
	for slot := range uint32(w.Slots) {
		w.Ops = append(w.Ops, replay.Op{Kind: replay.Alloc, Slot: slot, Size: 32 * device.MiB})
	}
	p, _ := newPlayer(t, w, alloc.WithPolicy(alloc.Torch))
	cold := pass(t, p)
	assert.EqualValues(t, 5, cold.SegmentsCreated)
	assert.EqualValues(t, 3, cold.SegmentsCreatedLate)
	assert.Zero(t, pass(t, p).SegmentsCreatedLate)
}

func TestAPassThatRunsOutOfMemoryFreesItsBlocks(t *testing.T) {
	w, err := replay.ReadFile("testdata/pinned-segment.csv", replay.BusiestDevice)
	require.NoError(t, err)
	p, m := newPlayer(t, w, alloc.WithPolicy(alloc.Torch), alloc.WithLimit(16*device.GiB))
	_, err = p.Pass()
	assert.ErrorIs(t, err, alloc.ErrOutOfMemory)
	assert.ErrorContains(t, err, "operation 6 of 6")
	assert.Zero(t, m.Stats().Active.All.Current)

	_, err = replay.NewPlayer(&replay.Workload{Ops: []replay.Op{{Slot: 1}}, Slots: 1, Streams: 1}, m.Allocator)
	assert.ErrorIs(t, err, alloc.ErrInvalid)
}

// A trace that has lost its start still gives the peaks that the program had during the rest.
func TestReplayingOurOwnSnapshot(t *testing.T) {
	for history, notes := range map[int]int{100: 0, 7: 1} {
		m, err := segalloc.Open(segalloc.Sim, 0, alloc.WithPolicy(alloc.Torch))
		require.NoError(t, err)
		m.RecordHistory(history)
		get := func(size device.Size) alloc.Block {
			b, err := m.Alloc(size, nil)
			require.NoError(t, err)
			return b
		}
		get(12 * device.MiB)
		require.NoError(t, m.Free(get(30*device.MiB)))
		require.NoError(t, m.EmptyCache())
		require.NoError(t, m.Free(get(40*device.MiB)))

		w, err := replay.FromSnapshot(m.Snapshot(), 0)
		require.NoError(t, err)
		assert.Len(t, w.Notes, notes)
		assert.Equal(t, 5, w.Count)
		assert.Equal(t, 52*device.MiB, w.PeakRequested)
		assert.Equal(t, 52*device.MiB, w.RecordedPeak)
		p, _ := newPlayer(t, w, alloc.WithPolicy(alloc.Torch))
		assert.Equal(t, 52*device.MiB, pass(t, p).PeakReserved, "the cache is emptied where the program did it")
	}
}

func TestChoosingADevice(t *testing.T) {
	allocs := func(ordinal, n int) snapshot.Trace {
		t := snapshot.Trace{Device: ordinal}
		for i := range n {
			t.Events = append(t.Events, trace.Event{Action: trace.Alloc, Addr: device.Ptr(1 + i), Size: 1})
		}
		return t
	}
	snap := &snapshot.Snapshot{Traces: []snapshot.Trace{allocs(0, 1), allocs(2, 3)}}
	w, err := replay.FromSnapshot(snap, replay.BusiestDevice)
	require.NoError(t, err)
	assert.Equal(t, 3, w.Count)
	assert.Zero(t, w.RecordedPeak, "there are no segments to tell by")
	assert.Equal(t, []string{"of the recorded devices [0 2], this is device 2, the busiest"}, w.Notes)
	w, err = replay.FromSnapshot(snap, 0)
	require.NoError(t, err)
	assert.Equal(t, 1, w.Count)
	_, err = replay.FromSnapshot(snap, 1)
	assert.EqualError(t, err, "nothing to replay: the snapshot has traces for devices [0 2], and none for 1")
	_, err = replay.FromSnapshot(new(snapshot.Snapshot), replay.BusiestDevice)
	assert.ErrorContains(t, err, "_record_memory_history")
	_, err = replay.FromSnapshot(&snapshot.Snapshot{Source: snapshot.Segalloc}, replay.BusiestDevice)
	assert.ErrorContains(t, err, "SEGALLOC_CONF=history")
	assert.ErrorContains(t, err, "torch.cuda.memory._record_memory_history()", "for users of the plug-in")
}

func TestATraceWithGaps(t *testing.T) {
	get, put := trace.Event{Action: trace.Alloc, Addr: 1, Size: 8}, trace.Event{Action: trace.FreeCompleted, Addr: 1, Size: 8}
	w, err := replay.FromSnapshot(&snapshot.Snapshot{Traces: []snapshot.Trace{{Events: []trace.Event{get, get, put, put}}}}, 0)
	require.NoError(t, err)
	assert.Equal(t, 4, w.Count)
	assert.EqualValues(t, 8, w.PeakRequested)
	assert.Equal(t, []string{"the trace has gaps: allocations or frees without their counterpart (2) are patched over"}, w.Notes)
}

// The snapshot has a block that was made after the trace stopped, in memory that the trace had used.
func TestABlockFromAfterTheTraceIsNotReplayed(t *testing.T) {
	const base = 1 << 30
	w, err := replay.FromSnapshot(&snapshot.Snapshot{
		Traces: []snapshot.Trace{{Events: []trace.Event{
			{Action: trace.Alloc, Addr: base, Size: 2048}, {Action: trace.FreeCompleted, Addr: base, Size: 2048},
		}}},
		Segments: []snapshot.Segment{{Addr: base, Size: 2048, Blocks: []snapshot.Block{
			{Addr: base, Size: 1024}, {Addr: base + 1024, Size: 1024, Requested: 1024, State: snapshot.Allocated},
		}}},
	}, 0)
	require.NoError(t, err)
	assert.Equal(t, 2, w.Count)
	assert.EqualValues(t, 2048, w.PeakRequested)
}

// Whatever is read without an error can be replayed.
func FuzzRead(f *testing.F) {
	for _, path := range []string{"testdata/stranded-streams.csv", "../../snapshot/snapfile/testdata/oom.pickle"} {
		data, err := os.ReadFile(path)
		require.NoError(f, err)
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		w, err := replay.Read(bytes.NewReader(data), replay.BusiestDevice)
		if err != nil {
			return
		}
		p, m := newPlayer(t, w)
		if _, err := p.Pass(); !errors.Is(err, alloc.ErrOutOfMemory) {
			require.NoError(t, err)
			require.Equal(t, w.PeakRequested, m.Stats().RequestedBytes.All.Peak)
		}
	})
}

func TestLatencies(t *testing.T) {
	w := &replay.Workload{Streams: 1, Slots: 2, Count: 3, Ops: []replay.Op{
		{Kind: replay.Alloc, Size: device.MiB}, {Kind: replay.Free}, {Kind: replay.Alloc, Slot: 1, Size: 30 * device.MiB},
	}}
	p, m := newPlayer(t, w)
	times, err := p.Latencies()
	require.NoError(t, err)
	assert.Len(t, times, 3)
	assert.EqualValues(t, 2, m.Stats().Allocation.All.Freed, "what is left is freed")

	p, _ = newPlayer(t, w, alloc.WithLimit(20*device.MiB))
	_, err = p.Latencies()
	assert.ErrorIs(t, err, alloc.ErrOutOfMemory)
	assert.ErrorContains(t, err, "operation 3 of 3")
}

func TestTheDeviceThatFailedIsReplayedBeforeTheBusiest(t *testing.T) {
	allocation := func(p device.Ptr) trace.Event { return trace.Event{Action: trace.Alloc, Addr: p, Size: device.MiB} }
	snap := &snapshot.Snapshot{Traces: []snapshot.Trace{
		{Device: 0, Events: []trace.Event{allocation(1 << 30), allocation(2 << 30), allocation(3 << 30)}},
		{Device: 1, Events: []trace.Event{allocation(4 << 30), {Action: trace.OOM, Size: device.GiB}}},
	}}
	w, err := replay.FromSnapshot(snap, replay.BusiestDevice)
	require.NoError(t, err)
	assert.Equal(t, 1, w.Device)
	assert.Contains(t, w.Notes, "of the recorded devices [0 1], this is device 1, which ran out of memory")
}
