package pprof_test

import (
	"bytes"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/google/pprof/profile"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/pprof"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

// samples returns the values of the profile of snap, by stack and labels.
func samples(t *testing.T, snap *snapshot.Snapshot) map[string][]int64 {
	var file bytes.Buffer
	require.NoError(t, pprof.Write(&file, snap))
	p, err := profile.Parse(&file)
	require.NoError(t, err)
	assert.Equal(t, "alloc_objects alloc_space peak_objects peak_space inuse_objects inuse_space", func() string {
		var names []string
		for _, kind := range p.SampleType {
			names = append(names, kind.Type)
		}
		return strings.Join(names, " ")
	}())
	got := map[string][]int64{}
	for _, s := range p.Sample {
		var key string
		for _, l := range s.Location {
			f := l.Line[0].Function
			assert.NotEqual(t, f.Name, f.SystemName, "pprof simplifies such a name")
			key += fmt.Sprintf("%s:%d; ", f.Name, l.Line[0].Line)
		}
		got[key+fmt.Sprint(s.Label)] = s.Value
	}
	return got
}

func TestSamples(t *testing.T) {
	stack := trace.NewStack(
		trace.Frame{Function: "torch::unwind::unwind()", File: "??"},
		trace.Frame{Function: "at::_ops::mm::call(at::Tensor const&)", File: "??"},
		trace.Frame{Function: "<module>", File: "/src/train.py", Line: 3})
	snap := &snapshot.Snapshot{
		Segments: []snapshot.Segment{
			{Addr: 0x1000, Size: 4096, Blocks: []snapshot.Block{
				{Addr: 0x1000, Size: 1024, Requested: 1024, State: snapshot.Allocated, Stack: stack}, {Addr: 0x1400, Size: 3072},
			}},
			{Device: 1, Addr: 0x1000, Size: 1536, Stream: 9, PoolID: trace.PoolID{1, 0}, Blocks: []snapshot.Block{
				{Addr: 0x1000, Size: 512, State: snapshot.Allocated, Label: "k\x1bv"},
				{Addr: 0x1200, Size: 512, State: snapshot.Allocated}, {Addr: 0x1400, Size: 512, State: snapshot.PendingFree},
			}},
		},
		Traces: []snapshot.Trace{{Events: []trace.Event{
			{Action: trace.Alloc, Addr: 0x1000, Size: 4096, Stack: stack}, {Action: trace.FreeCompleted, Addr: 0x1000, Size: 4096},
			{Action: trace.Alloc, Addr: 0x1000, Size: 1024, Stack: stack},
		}}},
	}
	assert.Equal(t, map[string][]int64{
		"at::_ops::mm::call:0; train.py:<module>:3; map[device:[0] pool:[default] stream:[0x0]]": {2, 5120, 1, 4096, 1, 1024},
		`[k\x1bv]:0; (no stack):0; map[device:[1] label:[k\x1bv] pool:[(1, 0)] stream:[0x9]]`:    {0, 0, 1, 512, 1, 512},
		"blocks of 512 B:0; (no stack):0; map[device:[1] pool:[(1, 0)] stream:[0x9]]":            {0, 0, 1, 512, 1, 512},
	}, samples(t, snap))
}

func TestNothingToWrite(t *testing.T) {
	assert.Empty(t, samples(t, &snapshot.Snapshot{}))
	assert.ErrorIs(t, pprof.Write(io.Discard, nil), device.ErrInvalid)
	assert.ErrorIs(t, pprof.Write(nil, &snapshot.Snapshot{}), device.ErrInvalid)
	r, w := io.Pipe()
	require.NoError(t, r.Close())
	assert.ErrorIs(t, pprof.Write(w, &snapshot.Snapshot{}), io.ErrClosedPipe)
}

func ExampleWrite() {
	snap, err := snapfile.ReadFile("../snapfile/testdata/oom.pickle")
	if err != nil {
		panic(err)
	}
	var file bytes.Buffer
	if err := pprof.Write(&file, snap); err != nil {
		panic(err)
	}
	p, err := profile.Parse(&file)
	if err != nil {
		panic(err)
	}
	for _, s := range p.Sample {
		fmt.Printf("line %d: %v at the peak, %v now\n", s.Location[1].Line[0].Line, device.Size(s.Value[3]), device.Size(s.Value[5]))
	}
	// Output:
	// line 8: 1.56 GiB at the peak, 0 B now
	// line 9: 0 B at the peak, 120 MiB now
}
