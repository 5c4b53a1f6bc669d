package snapfile_test

import (
	"encoding/base64"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

const pageStart = "\n<!DOCTYPE html>\n<html><body><script type=\"module\">\nconst local_files = [{\"name\": \"snapshot.pickle\", \"base64\": \""

func page(pickle string) string {
	return pageStart + base64.StdEncoding.EncodeToString([]byte(pickle)) + "\"}]\n</script></body>"
}

func TestAPageOfPyTorchsViewer(t *testing.T) {
	history := timeline.New(mustRead(t, load(t, "memory-viz.html.gz")), 0)
	assert.Equal(t, snapshot.PyTorch, history.Source)
	assert.Len(t, history.Events, 213)
	assert.Equal(t, 800*device.MiB, history.Allocated[history.Peak])
	assert.True(t, history.HasStacks())
}

func TestPagesAsTheyAreSaved(t *testing.T) {
	pickle := string(load(t, "oom.pickle"))
	plain := page(pickle)
	change := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(plain) }
	for name, text := range map[string]string{
		"as written": plain,
		"padded":     page(pickle + "\x00\x00\x00"),
		"gzipped":    string(gzipped(t, []byte(plain))),
		"on Windows": "\ufeff" + change("\n", "\r\n"),
		"UTF-16":     utf16LE(plain),
		"by a browser": change(
			"\n<!DOCTYPE html>\n<html>", "<!-- saved from url=(0014)about:internet -->\n<html><head><style>"+strings.Repeat("a{b:url(data:;base64,AA)}", 9000)+"</style></head>",
			"</body>", "<svg>"+strings.Repeat(`<polygon points="0,0"/>`, 9000)+"</svg></body></html>"),
		"by a formatter": change(`"name": "snapshot.pickle", "base64": "`, "\n  name: 'snapshot.pickle',\n  base64:\n    '", `"}]`, "',\n}];"),
	} {
		assert.Equal(t, mustRead(t, pickle), mustRead(t, text), name)
	}
}

func TestAPageWithoutFreesIsNotedAsPerhapsFiltered(t *testing.T) {
	notes := func(events string) string {
		pickle := written(t, mustRead(t, `{"device_traces": [[`+events+`]]}`), snapfile.Format{})
		return strings.Join(mustRead(t, page(string(pickle))).Notes, "\n")
	}
	const allocation = `{"action": "alloc", "addr": 512, "size": 512}`
	assert.Contains(t, notes(allocation), "filter_freed=True")
	assert.Empty(t, notes(allocation+`, {"action": "free_completed", "addr": 512, "size": 512}`))
}

func TestBadPages(t *testing.T) {
	pickle := string(load(t, "oom.pickle"))
	whole := page(pickle)
	for n := len(pageStart); n <= strings.Index(whole, `"}]`); n += 97 {
		require.ErrorIs(t, refusal(whole[:n]), snapfile.ErrTruncated, n)
	}
	assert.ErrorIs(t, refusal(page(pickle[:500])), snapfile.ErrTruncated)
	assert.ErrorIs(t, refusal(strings.Replace(whole, `"gA`, `"g*`, 1)), snapfile.ErrDamaged)
	assert.ErrorIs(t, refusal(page("\x80\x02cbuiltins\nprint\n)R.")), snapfile.ErrCode)
	assert.ErrorContains(t, refusal(strings.Replace(whole, `"}]`, `"}, {"name": "b", "base64": "gARdLg=="}]`, 1)), "several snapshots")
}

// plotted is what profile_plot makes of one GPU and the CPU.
const plotted = `{"device_traces": [
	[{"action": "alloc", "addr": 8192, "size": 100, "category": "gradient"},
	 {"action": "free_requested", "addr": 4096, "size": 30}, {"action": "free_completed", "addr": 4096, "size": 30}],
	[{"action": "alloc", "addr": 64, "size": 8, "category": "unknown"}]],
  "segments": [{"device": 0, "address": 4096, "total_size": 999999999, "blocks": [
	{"size": 100, "state": "active_allocated"}, {"size": 999999699, "state": "inactive"}, {"size": 200, "state": "active_allocated"}]}]}`

func TestProfilePlotsSegmentsAreNotTakenAsRecorded(t *testing.T) {
	snap := mustRead(t, page(string(written(t, mustRead(t, plotted), snapfile.Format{}))))
	assert.Equal(t, snapshot.MemoryTimeline, snap.Source)
	assert.Empty(t, snap.Segments)
	assert.Equal(t, []int{0}, timeline.Devices(snap))
	history := timeline.New(snap, 0)
	assert.Equal(t, []device.Size{230, 330, 300, 300, 300}, history.Allocated)
	assert.Equal(t, map[string]device.Size{"": 200, "GRADIENT": 100}, bytesByLabel(history, history.Now()))
}

// The two files are of one profile, on the CPU.
func TestProfilePlotAgreesWithTheRawTimeline(t *testing.T) {
	plot := timeline.New(mustRead(t, load(t, "cpu-profile-plot.html.gz")), 0)
	raw := timeline.New(mustRead(t, load(t, "cpu.raw.json.gz")), 0)
	assert.Positive(t, raw.Allocated[0])
	assert.Equal(t, raw.Allocated[0], plot.Allocated[0])
	assert.Equal(t, raw.Allocated[raw.Peak], plot.Allocated[plot.Peak])
	assert.Equal(t, bytesByLabel(raw, raw.Now()), bytesByLabel(plot, plot.Now()))
}
