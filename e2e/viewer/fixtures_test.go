package viewer_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/e2e/internal/browser"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/snapshot/viewer"
	"github.com/segalloc/segalloc/trace"
)

const (
	mib      = device.MiB
	testdata = "../../snapshot/snapfile/testdata/"
)

func recorded(t testing.TB, name string) *snapshot.Snapshot {
	f, err := os.Open(testdata + name)
	require.NoError(t, err)
	snap, err := snapfile.Read(f)
	require.NoError(t, err)
	require.NoError(t, f.Close())
	return snap
}

// written returns the path of a file that holds the page of snap.
func written(t testing.TB, snap *snapshot.Snapshot, title string) string {
	return writtenWith(t, snap, viewer.Options{Title: title})
}

func writtenWith(t testing.TB, snap *snapshot.Snapshot, o viewer.Options) string {
	f, err := os.Create(filepath.Join(t.TempDir(), "page.html"))
	require.NoError(t, err)
	require.NoError(t, viewer.Write(t.Context(), f, snap, o))
	require.NoError(t, f.Close())
	return f.Name()
}

// open loads a page. When the test ends, it must have asked for nothing else and have had no error.
func open(t testing.TB, b *browser.Browser, path string) *browser.Page {
	return openSized(t, b, path, 1440, 900)
}

// openSized is open in a window of some size. The path may end in a # and a view.
func openSized(t testing.TB, b *browser.Browser, path string, width, height int) *browser.Page {
	p := b.NewPage(t)
	p.Resize(width, height, 1)
	p.Load("file://" + path)
	p.Run("await ready")
	file, _, _ := strings.Cut(path, "#")
	t.Cleanup(func() {
		p.Run("")
		require.Equal(t, []string{"file://" + file}, slices.Compact(p.Requests()))
		require.Empty(t, p.Complaints())
	})
	return p
}

func calledBy(function string, line int) *trace.Stack {
	const torch = "/usr/lib/python3/site-packages/torch/nn/"
	return trace.NewStack(
		trace.Frame{Function: "linear", File: torch + "functional.py", Line: 11},
		trace.Frame{Function: "_call_impl", File: torch + "modules/module.py", Line: 22},
		trace.Frame{Function: function, File: "/src/model.py", Line: line},
		trace.Frame{Function: "main", File: "/src/train.py", Line: 7},
	)
}

// script makes a trace, and the snapshot that it ends in.
type script struct {
	events []trace.Event
	stream device.StreamID
}

func (s *script) do(action trace.Action, addr device.Ptr, size device.Size, stack *trace.Stack) *trace.Event {
	n := int64(len(s.events))
	s.events = append(s.events, trace.Event{Action: action, Addr: addr, Size: size, Stream: s.stream, Stack: stack, UnixMicro: 1e15 + 10*n + n%7})
	return &s.events[n]
}

func (s *script) free(addr device.Ptr, size device.Size) {
	s.do(trace.FreeRequested, addr, size, nil)
	s.do(trace.FreeCompleted, addr, size, nil)
}

func (s *script) snapshot() *snapshot.Snapshot {
	snap := &snapshot.Snapshot{Traces: []snapshot.Trace{{Events: s.events}}}
	t := timeline.New(snap, 0)
	snap.Segments = t.At(t.Now())
	return snap
}

// The addresses in small. They are too large for JavaScript's numbers.
const (
	huge    = device.Ptr(0xf123_4567_0000_0000)
	weights = huge
	crumb   = huge + device.Ptr(5000*mib) + 512
	spike   = huge + device.Ptr(6000*mib)
	shared  = device.Ptr(0x7f00_0000_0000)
	waiting = shared + device.Ptr(1024*mib)
)

// The moments of small.
const (
	spikeMoment   = 7
	firstFailure  = 10
	secondFailure = 12
	smallNow      = 13
)

// small has a block of 512 bytes in a segment of 8 GiB, a peak of one event, two failures, a pending free and registrations.
func small() *snapshot.Snapshot {
	var s script
	s.do(trace.SegmentAlloc, huge, 8192*mib, calledBy("load", 10))
	s.do(trace.Alloc, weights, 2048*mib, calledBy("load", 10)).Label = "weights"
	s.do(trace.Alloc, crumb, 500, calledBy("count", 20))
	s.do(trace.SegmentAlloc, shared, 2048*mib, calledBy("bucket", 30))
	s.do(trace.Alloc, shared, 512*mib, calledBy("bucket", 30))
	s.do(trace.Alloc, waiting, 256*mib, calledBy("bucket", 31))
	s.do(trace.Alloc, spike, 2000*mib, calledBy("attend", 40))
	s.free(spike, 2000*mib)
	s.do(trace.OOM, 0, 5000*mib, calledBy("grow", 50))
	s.do(trace.FreeRequested, waiting, 256*mib, nil)
	s.do(trace.OOM, 0, 6000*mib, calledBy("regrow", 60))
	snap := s.snapshot()
	snap.Source = snapshot.Segalloc
	snap.Segments[0].Pool, snap.Segments[0].PoolID, snap.Segments[0].Registered = "gradients", trace.PoolID{0, 1}, []string{"data-parallel", "tensor-parallel"}
	return snap
}

// training returns about n events: a model of so many blocks, 50 to a segment, then steps that build up activations and let them go.
func training(n, kept int) *snapshot.Snapshot {
	random := rand.New(rand.NewPCG(1, 2))
	stacks := make([]*trace.Stack, 400)
	for i := range stacks {
		stacks[i] = calledBy(fmt.Sprint("layer", i/10), 100+i)
	}
	var s script
	next := shared
	segment := func(size device.Size) device.Ptr {
		s.do(trace.SegmentAlloc, next, size, stacks[0])
		next = next.Add(size)
		return next - device.Ptr(size)
	}
	var base device.Ptr
	for i := range kept {
		if i%50 == 0 {
			base = segment(20 * mib)
		}
		s.do(trace.Alloc, base.Add(device.Size(i%50)*400*device.KiB), device.Size(1+random.IntN(800))*512, stacks[i/500%4])
	}
	const slots, slot = 2000, 16 * mib
	var places [slots]device.Ptr
	for i := range places {
		if i%10 == 0 {
			s.stream, base = device.StreamID(i/1000), segment(10*slot)
		}
		places[i] = base.Add(device.Size(i%10) * slot)
	}
	for len(s.events) < n {
		sizes := make([]device.Size, slots/2+random.IntN(slots/2))
		for i := range sizes {
			s.stream, sizes[i] = device.StreamID(i/1000), device.Size(1+random.Int64N(int64(slot)))
			s.do(trace.Alloc, places[i], sizes[i], stacks[4+min(random.IntN(396), i/300)])
		}
		for i := len(sizes) - 1; i >= 0; i-- {
			s.stream = device.StreamID(i / 1000)
			s.free(places[i], sizes[i])
		}
	}
	return s.snapshot()
}
