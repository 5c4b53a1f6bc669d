package snapfile_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

func chromeTrace(events ...string) string {
	return `{"schemaVersion": 1, "traceEvents": [` + strings.Join(events, ",\n") + `]}`
}

// memory returns a call on CUDA device 0, by thread 1.
func memory(micros, addr int, bytes, allocated, reserved device.Size) string {
	return fmt.Sprintf(`{"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": %d, "args": {"Device Type": 1, "Device Id": 0, `+
		`"Addr": %d, "Bytes": %d, "Total Allocated": %d, "Total Reserved": %d}}`, micros, addr, bytes, allocated, reserved)
}

func failure(micros int, bytes, allocated, reserved device.Size) string {
	return strings.NewReplacer("[memory]", "[OutOfMemory]", `"Addr": 0, `, "").Replace(memory(micros, 0, bytes, allocated, reserved))
}

func span(category, name string, micros, duration int) string {
	return fmt.Sprintf(`{"ph": "X", "cat": %q, "name": %q, "pid": 1, "tid": 1, "ts": %d, "dur": %d}`, category, name, micros, duration)
}

// set gives an event another value for a key whose value is 0 or 1.
func set(event, key string, value int) string {
	to := fmt.Sprintf("%q: %d,", key, value)
	return strings.NewReplacer(fmt.Sprintf("%q: 0,", key), to, fmt.Sprintf("%q: 1,", key), to).Replace(event)
}

func historyOf(t *testing.T, events ...string) *timeline.Timeline {
	return timeline.New(mustRead(t, chromeTrace(events...)), 0)
}

func TestAProfilerTraceAgreesWithTheSnapshotOfItsRun(t *testing.T) {
	snap := mustRead(t, load(t, "profiler.pt.trace.json.gz"))
	assert.Equal(t, snapshot.Profiler, snap.Source)
	assert.Empty(t, snap.Segments)
	got := timeline.New(snap, 0)
	want := timeline.New(mustRead(t, load(t, "memory-viz.html.gz")), 0)
	assert.Equal(t, slices.Compact(want.Allocated), slices.Compact(got.Allocated))
	assert.Equal(t, slices.Compact(want.Reserved), slices.Compact(got.Reserved))
	assert.Empty(t, got.Spans)
}

// The file is one step of a trace that PyTorch 2.11 wrote on an H100, without the events that bear on no allocation.
func TestARecordedProfilerTrace(t *testing.T) {
	snap := mustRead(t, load(t, "h100.pt.trace.json.gz"))
	history := timeline.New(snap, 0)
	assert.Equal(t, device.Size(624537088), history.Allocated[history.Peak], "max_memory_allocated")
	assert.Equal(t, device.Size(668991488), slices.Max(history.Reserved), "max_memory_reserved")
	assert.Equal(t, device.Size(246671872), bytesByLabel(history, 0)["before the profile"], "memory_allocated between steps")
	require.Len(t, snap.Devices, 1)
	assert.Equal(t, "NVIDIA H100 80GB HBM3", snap.Devices[0].Name)
	assert.Len(t, snap.Annotations, 12)
	for _, b := range history.Blocks[1:] {
		require.NotNil(t, b.Stack)
	}
	readsBack(t, load(t, "h100.pt.trace.json.gz"))
}

func TestMemoryFromBeforeTheProfile(t *testing.T) {
	history := historyOf(t,
		memory(1, 0x1000, 512, 10752, 20000),
		memory(2, 0x9000, -2048, 8704, 20000),
		memory(3, 0x9000, 4096, 12800, 30000),
		failure(4, 1<<60, 12800, 15000))
	assert.Equal(t, []device.Size{10240, 10752, 8704, 8704, 12800, 12800, 12800, 12800}, history.Allocated)
	assert.Equal(t, []device.Size{20000, 20000, 20000, 20000, 30000, 15000, 15000, 15000}, history.Reserved)
	assert.Equal(t, map[string]device.Size{"": 2048, "before the profile": 8192}, bytesByLabel(history, 0))
	assert.Equal(t, []int{5}, history.Failures)
	assert.Equal(t, device.Size(1<<60), history.Events[5].Size)
}

// A model allocator serves three threads. The file lists them one after another, in whole microseconds, and may lack one.
func TestTheTotalsOfAProfilerTraceAreKept(t *testing.T) {
	for seed := range uint64(200) {
		r := rand.New(rand.NewPCG(seed, 0))
		missesAThread := seed%2 == 1
		var threads [3][]string
		var slots [12]device.Size
		var allocated, reserved, peak, last device.Size
		for i := range 120 {
			slot := 4*(i%3) + r.IntN(4) // No block is allocated and freed in one microsecond, which would leave the order in doubt.
			bytes := -slots[slot]
			if bytes == 0 {
				bytes = device.Size(512*(1+r.IntN(1000)) + i<<20)
			}
			slots[slot] += bytes
			allocated += bytes
			reserved = max(reserved, allocated)
			thread := r.IntN(len(threads))
			if i < 20 || missesAThread && thread == 0 {
				continue
			}
			threads[thread] = append(threads[thread], set(memory(i/3, (1+slot)<<30, bytes, allocated, reserved), "tid", thread))
			peak = max(peak, allocated, allocated-bytes)
			last = allocated
		}
		history := historyOf(t, slices.Concat(threads[:]...)...)
		assert.Equal(t, peak, history.Allocated[history.Peak], seed)
		notes := strings.Join(history.Notes, "\n")
		assert.NotContains(t, notes, "gaps", seed)
		assert.Equal(t, missesAThread, strings.Contains(notes, "the profiler missed some calls"), seed)
		if !missesAThread {
			assert.Equal(t, last, history.Allocated[history.Now()], seed)
			assert.Equal(t, reserved, slices.Max(history.Reserved), seed)
		}
	}
}

func TestTheDevicesOfAProfilerTrace(t *testing.T) {
	onCPU := set(set(memory(1, 0x10, 100, 100, 0), "Device Type", 0), "Device Id", -1)
	snap := mustRead(t, chromeTrace(onCPU, memory(2, 0x1000, 512, 512, 512), set(memory(3, 0x1000, 1024, 1024, 2048), "Device Id", 3), span("user_annotation", "step", 1, 5)))
	assert.Equal(t, []int{0, 3}, timeline.Devices(snap))
	assert.Equal(t, []device.Size{0, 512, 512}, timeline.New(snap, 0).Allocated)
	assert.Equal(t, []device.Size{0, 1024, 1024}, timeline.New(snap, 3).Allocated)
	assert.Contains(t, snap.Annotations, snapshot.Annotation{Name: "step", Device: 3, UnixMicro: 1})
	assert.Empty(t, snap.Notes)

	history := historyOf(t, onCPU)
	assert.Equal(t, []device.Size{0, 100, 100}, history.Allocated)
	assert.Contains(t, history.Notes, "the memory is the CPU's, and is shown as device 0")

	history = historyOf(t, memory(1, 0x1000, 512, 512, 512), set(memory(2, 0x1000, 8, 8, 8), "Device Type", 12))
	assert.Equal(t, []device.Size{0, 512, 512}, history.Allocated)
	assert.Contains(t, history.Notes, "another kind of accelerator is left out, with its 1 event")
}

func TestATraceOfPyTorch1HasNoAddresses(t *testing.T) {
	call := func(micros, bytes int) string {
		return fmt.Sprintf(`{"name": "[memory]", "tid": 7, "ts": %d, "args": {"Device Type": 1, "Device Id": 0, "Bytes": %d}}`, micros, bytes)
	}
	operator := func(name string) string {
		return `{"cat": "Operator", "name": "` + name + `", "tid": "7", "ts": 1, "dur": 1}`
	}
	snap := mustRead(t, chromeTrace(operator("ProfilerStep#5"), operator("aten::empty"), call(1, 512), call(3, -1024), call(4, -512)))
	assert.Equal(t, []device.Size{1024, 1536, 512, 512, 0, 0, 0}, timeline.New(snap, 0).Allocated)
	assert.Equal(t, []trace.Frame{{Function: "aten::empty"}}, snap.Traces[0].Events[0].Stack.Frames())
	assert.Equal(t, "ProfilerStep#5", snap.Annotations[0].Name)
	assert.Contains(t, snap.Notes[0], "has no addresses")
}

var annotated = `{"traceEvents": [` + strings.Join([]string{
	memory(14, 0x1000, 512, 512, 512),
	memory(31, 0x2000, 512, 1024, 1024),
	set(memory(32, 0x3000, 512, 1536, 2048), "tid", 2),
	memory(41, 0x4000, 512, 2048, 2048),
	span("user_annotation", "forward", 10, 10),
	span("user_annotation", "backward", 20, 30),
	span("user_annotation", "ProfilerStep#1", 10, 40),
	span("gpu_user_annotation", "forward", 15, 30),
	span("cuda_runtime", "cudaMalloc", 13, 2),
	span("cpu_op", "aten::empty", 13, 2),
	span("python_function", "train.py(3): step", 10, 40),
	`{"cat": "python_function", "name": "<built-in method randn of type object at 0x7f51>", "pid": 1, "tid": 1, "ts": 12.5, "dur": 3, "args": {"CallFrom": "train.py:5"}}`,
}, ",\n") + `], "baseTimeNanoseconds": 1000000}`

func TestTheStacksAndAnnotationsOfAProfilerTrace(t *testing.T) {
	snap := mustRead(t, annotated)
	events := snap.Traces[0].Events
	assert.Equal(t, []trace.Frame{
		{Function: "aten::empty"}, {Function: "<built-in method randn of type object>"}, {Function: "step", File: "train.py", Line: 5},
	}, events[0].Stack.Frames())
	assert.Equal(t, []trace.Frame{{Function: "step", File: "train.py", Line: 3}}, events[1].Stack.Frames())
	assert.Nil(t, events[2].Stack, "it is on another thread")
	assert.Same(t, events[1].Stack, events[3].Stack)
	assert.Equal(t, int64(1014), events[0].UnixMicro)
	assert.Equal(t, []snapshot.Annotation{
		{Name: "ProfilerStep#1", UnixMicro: 1010}, {Name: "forward", UnixMicro: 1010}, {Name: "forward", End: true, UnixMicro: 1020},
		{Name: "backward", UnixMicro: 1020}, {Name: "backward", End: true, UnixMicro: 1050}, {Name: "ProfilerStep#1", End: true, UnixMicro: 1050},
	}, snap.Annotations)
}

func TestProfilerTracesAsTheyAreSaved(t *testing.T) {
	event := memory(1700000000000040, 0x1000, 512, 1024, 2048)
	plain := chromeTrace(event)
	for name, text := range map[string]string{
		"the list alone":   "[" + event + "]",
		"UTF-16":           utf16LE(plain),
		"indented":         strings.NewReplacer(",", "\r\n  ,\r\n\t", ":", " : ").Replace(plain),
		"sorted keys":      `{"a": {"b": [1]}, "traceEvents": [{"args": {"Addr": 4096, "Bytes": 512, "Device Id": 0, "Device Type": 1, "Total Allocated": 1024, "Total Reserved": 2048}, "name": "[memory]", "ts": 1700000000000040}]}`,
		"floats":           strings.NewReplacer("512", "512.0", "1700000000000040", "1.70000000000004e15").Replace(plain),
		"a time in quotes": strings.Replace(plain, "1700000000000040", `"1700000000000040.250"`, 1),
		"escapes":          strings.Replace(plain, "[memory]", `\u005bmemory]`, 1),
		"a Windows path":   strings.Replace(plain, "]}", `], "traceName": "C:\Users\x.json"}`, 1),
		"odd other events": chromeTrace(`{"name": "k\"]}", "args": {"device": N/A, "rate": -inf, "dims": [[], ["}"]]}}`, `{}`, `7`, `{"cat": "cpu_op"}`, event),
	} {
		assert.Equal(t, mustRead(t, plain), mustRead(t, text), name)
	}
}

func TestBadProfilerTraces(t *testing.T) {
	good := memory(1, 0x1000, 512, 512, 1024)
	change := func(from, to string) string { return chromeTrace(strings.Replace(good, from, to, 1)) }
	for text, want := range map[string]string{
		chromeTrace(): "pass profile_memory=True",
		`{"distributedInfo": {"pg_config": []}, "traceEvents": [` + span("cpu_op", "aten::mm", 1, 2) + `]}`: "without [memory] events",
		change(`"Bytes": 512`, `"Size": 512`):                  `event 0 of the trace, a [memory]: it has no "Bytes"`,
		change(`"Bytes": 512`, `"Bytes": "1,024"`):             `its "Bytes" is "1,024"`,
		change(`"Bytes": 512`, `"Bytes": 4611686018427387904`): "beyond any device",
		change(`"ts": 1`, `"ts": NaN`):                         `its "ts" is "NaN"`,
		change("[memory]", " [memory] "):                       `has the fields of a [memory], and the name " [memory] "`,
		change("1024", "-1"):                                   "is negative",
		chromeTrace(set(good, "Device Id", 5000)):              "the device ordinal 5000",
		chromeTrace(good, set(good, "pid", 2)):                 `the processes "1" and "2" both use device 0`,
	} {
		assert.ErrorIs(t, refusal(text), snapfile.ErrNotSnapshot, want)
		assert.ErrorContains(t, refusal(text), want)
	}
	assert.ErrorIs(t, refusal(chromeTrace(good)+"{}"), snapfile.ErrDamaged)
	assert.ErrorIs(t, refusal(chromeTrace(good+good)), snapfile.ErrDamaged)
	for n := 1; n < len(annotated); n++ {
		require.ErrorIs(t, refusal(annotated[:n]), snapfile.ErrTruncated, annotated[:n])
	}
}
