package snapfile_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

const rawTimeline = `[[-1, 1, 1000, 0], [1000, 2, 70, 4], [2000, 2, 70, 7], [3000, 3, -1000, 0], [3000, 3, 1000, 0],
	[4000, 3, -70, 7], [4000, 3, 70, 5], [5000, 4, -70, 4], [6000, 4, -9, 2], [7000, 4, -70, 6]]`

func bytesByLabel(history *timeline.Timeline, m timeline.Moment) map[string]device.Size {
	sums := map[string]device.Size{}
	for _, b := range history.Blocks {
		if b.State(m) == snapshot.Allocated {
			sums[b.Label] += b.Size
		}
	}
	return sums
}

func TestARawTimeline(t *testing.T) {
	snap := mustRead(t, rawTimeline)
	assert.Equal(t, snapshot.MemoryTimeline, snap.Source)
	history := timeline.New(snap, 0)
	for m, want := range map[timeline.Moment]map[string]device.Size{
		0:             {"PARAMETER": 1000, "INPUT": 9},
		2:             {"PARAMETER": 1000, "INPUT": 9, "ACTIVATION": 70, "": 70},
		5:             {"PARAMETER": 1000, "INPUT": 9, "ACTIVATION": 70, "GRADIENT": 70},
		7:             {"PARAMETER": 1000, "INPUT": 9, "GRADIENT": 70},
		history.Now(): {"PARAMETER": 1000},
	} {
		assert.Equal(t, want, bytesByLabel(history, m), m)
	}
	assert.Equal(t, device.Size(1149), history.Allocated[history.Peak])
	assert.Equal(t, int64(4), history.UnixMicro(5))
	assert.Empty(t, history.Spans)
	readsBack(t, []byte(rawTimeline))
}

// PyTorch 2.11 wrote both files from one profile on an H100.
func TestARawTimelineAgreesWithPyTorchsSums(t *testing.T) {
	var file [2]json.RawMessage
	var times []int64
	var sums [][]device.Size
	require.NoError(t, json.Unmarshal([]byte(unpacked(t, "h100-sums.json.gz")), &file))
	require.NoError(t, json.Unmarshal(file[0], &times))
	require.NoError(t, json.Unmarshal(file[1], &sums))
	history := timeline.New(mustRead(t, load(t, "h100.raw.json.gz")), 0)

	// PyTorch sums up each microsecond, and rounds its times through a float, so its states are found in order rather than by time.
	var m timeline.Moment
	for i, row := range sums {
		want := map[string]device.Size{}
		for j, name := range []string{"PARAMETER", "OPTIMIZER_STATE", "INPUT", "TEMPORARY", "ACTIVATION", "GRADIENT", "AUTOGRAD_DETAIL", ""} {
			if row[j+1] != 0 {
				want[name] = row[j+1]
			}
		}
		for !assert.ObjectsAreEqual(want, bytesByLabel(history, m)) {
			m++
			require.LessOrEqual(t, m, history.Now(), "no moment has the sums %v of time %d", want, times[i])
		}
	}
}

func TestBadTimelines(t *testing.T) {
	for text, want := range map[string]string{
		`[[1, 2, 8, 0], [1, 5, 8, 0]]`:       "row 2 of the memory timeline is not",
		`[[1, 2, 8, 8]]`:                     "row 1",
		`[[1, 2, 8]]`:                        "row 1",
		`[[1, 2, 8, 0, 0]]`:                  "row 1",
		`[[1, 2, 8.5, 0]]`:                   "row 1",
		`[[1, 2, -8, 0]]`:                    "row 1",
		`[[1, 4, 8, 0]]`:                     "row 1",
		`[[1, 3, 8, 0]]`:                     "row 1",
		`[[1, 3, -8, 0], [1, 3, 9, 0]]`:      "row 2",
		`[[1, 2, 4611686018427387904, 0]]`:   "beyond any device",
		`[[1, 2, 3, 4], [[0, 8], [0, 9]]]`:   "sums by category",
		`[[], []]`:                           "sums by category",
		string(load(t, "h100-sums.json.gz")): "export it to a name that ends in .raw.json.gz",
	} {
		assert.ErrorIs(t, refusal(text), snapfile.ErrNotSnapshot)
		assert.ErrorContains(t, refusal(text), want)
	}
	for n := 1; n < len(rawTimeline); n++ {
		assert.ErrorIs(t, refusal(rawTimeline[:n]), snapfile.ErrTruncated, rawTimeline[:n])
	}
}
