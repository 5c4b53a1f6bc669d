package snapfile_test

import (
	"bytes"
	"runtime/pprof"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/snapshot/perfetto"
	ourpprof "github.com/segalloc/segalloc/snapshot/pprof"
	"github.com/segalloc/segalloc/snapshot/viewer"
)

func TestOtherKindsAreNamed(t *testing.T) {
	for text, want := range map[string]string{
		"\x0a\x04\x08\x01\x10\x02\x0a\x04\x08\x03\x10\x04":                                  "JAX's device memory profile",
		"\x0a\xc5\x01\x08\x01\x12\x0d/device:GPU:0":                                         "an XPlane trace",
		"\x18\x00\x00\x00\x00\x00\x00\x00????\x1a\x0dbrain.Event:2":                         "a TensorBoard event file",
		"NVIDIA Tegra Profiler Report 2025@1":                                               "Nsight Systems",
		"NVR\x00\x02\x00\x00\x00":                                                           "Nsight Compute",
		"SQLite format 3\x00":                                                               "an SQLite database",
		"\x7b\x00\x00\x00\x00\x00\x00\x00{\"weight\":{":                                     "a safetensors file",
		"\x93NUMPY\x01\x00":                                                                 "a NumPy array",
		"PK\x03\x04....a.npy\x93NUMPY":                                                      "an archive of NumPy arrays",
		"From: <Saved by Blink>\r\n":                                                        "save it as HTML",
		"<html><head><title>GPU Memory Timeline HTML</title>":                               "a picture of a memory timeline",
		"\n<!DOCTYPE html><script>\nlet alloc_data = {}":                                    "PyTorch 2.0's _memory_viz",
		"<!DOCTYPE html><title>Sign in</title>":                                             "a web page without a snapshot",
		`{"segalloc_flight": 1, "ops": []}`:                                                 "a flight dump; give it to segalloc hang",
		`{"version": "2.9", "pg_config": {}, "entries": []}`:                                "PyTorch's flight recorder; give it to segalloc hang",
		"\x80\x02}X\x09\x00\x00\x00pg_config}s.":                                            "PyTorch's flight recorder",
		`{"active.all.allocated": 3}`:                                                       "torch.cuda.memory_stats",
		"\x80\x02ccollections\nOrderedDict\n)RX\x14\x00\x00\x00active.all.allocatedK\x03s.": "torch.cuda.memory_stats",
		"|=====|\n|  PyTorch CUDA memory summary, device ID 0  |":                           "torch.cuda.memory_summary",
		"[rank0]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB":   "a log with PyTorch's out-of-memory error",
		"{'segments': [{'device': 0, 'address': 1, 'total_size': 2}]}":                      "a snapshot as Python prints it",
		"timestamp, memory.used [MiB]\n":                                                    "nvidia-smi",
	} {
		assert.ErrorContains(t, refusal(text), want)
		assert.ErrorContains(t, refusal(gzipped(t, []byte(text))), want)
	}
}

func TestOurOwnExportsAreNamed(t *testing.T) {
	snap := mustRead(t, load(t, "oom.pickle"))
	var page, trace, profile, heap bytes.Buffer
	require.NoError(t, viewer.Write(t.Context(), &page, snap, viewer.Options{}))
	require.NoError(t, perfetto.Write(&trace, snap))
	require.NoError(t, ourpprof.Write(&profile, snap))
	require.NoError(t, pprof.WriteHeapProfile(&heap))
	assert.ErrorContains(t, refusal(page.Bytes()), "a page that segalloc view wrote")
	assert.ErrorContains(t, refusal(trace.Bytes()), "segalloc's export for Perfetto")
	assert.ErrorContains(t, refusal(profile.Bytes()), "a pprof profile")
	assert.ErrorContains(t, refusal(heap.Bytes()), "a pprof profile")
}

func TestAMarkInASnapshotIsOnlyText(t *testing.T) {
	const label = `NVIDIA-SMI <html> pg_config \"traceEvents\": []`
	snap := mustRead(t, `{"device_traces": [[{"action": "oom", "user_metadata": "`+label+`"}]]}`)
	assert.Contains(t, snap.Traces[0].Events[0].Label, "pg_config")
}
