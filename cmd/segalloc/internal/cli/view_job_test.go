package cli_test

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

// jobToView returns a folder of ranks that each hold 1 GiB.
func jobToView(t *testing.T, ranks int) string {
	dir := t.TempDir()
	events := []trace.Event{
		{Action: trace.SegmentAlloc, Addr: 1 << 40, Size: device.GiB},
		{Action: trace.Alloc, Addr: 1 << 40, Size: device.GiB},
	}
	for rank := range ranks {
		f, err := os.Create(filepath.Join(dir, fmt.Sprintf("rank%d.pickle", rank)))
		require.NoError(t, err)
		require.NoError(t, snapfile.Write(f, &snapshot.Snapshot{Traces: []snapshot.Trace{{Events: events}}}, snapfile.Format{}))
		require.NoError(t, f.Close())
	}
	return dir
}

func TestViewMakesARanksPageWhenItIsOpened(t *testing.T) {
	dir := jobToView(t, 4)
	address := viewing(t, dir)
	get := func(query string) (int, string) {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, address.String()+query, nil)
		require.NoError(t, err)
		response, err := new(http.Transport).RoundTrip(request)
		require.NoError(t, err)
		body, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		return response.StatusCode, string(body)
	}
	status, page := get("?file=1")
	assert.Equal(t, http.StatusOK, status)
	assert.Equal(t, 1, strings.Count(page, `<script id="data`))
	get("?file=0")
	require.NoError(t, os.Remove(filepath.Join(dir, "rank1.pickle")))
	status, page = get("?file=1")
	assert.Equal(t, http.StatusInternalServerError, status, "its page was not kept")
	assert.Contains(t, page, "rank1.pickle")
	for _, query := range []string{"?file=4", "?file=-1", "?file=01", "?file=rank0.pickle"} {
		status, _ = get(query)
		assert.Equal(t, http.StatusNotFound, status, query)
	}
}

func TestViewOfAJobWithMistakes(t *testing.T) {
	dir := jobToView(t, 3)
	first := filepath.Join(dir, "rank0.pickle")
	code, _, stderr := run(t, "", "view", dir, "-o", first)
	assert.Equal(t, 2, code)
	assert.Contains(t, stderr, "would replace the snapshot")
	code, _, stderr = run(t, "", "view", first, "-", "-o", "-")
	assert.Equal(t, 2, code)
	assert.Contains(t, stderr, "standard input cannot be read twice")

	require.NoError(t, os.Truncate(first, 20))
	code, page, stderr := run(t, "", "view", dir, "-o", "-")
	assert.Equal(t, 1, code)
	assert.Contains(t, stderr, first)
	assert.Contains(t, page, `<span class="tag bad">error</span>`+first)
	assert.Equal(t, 2, strings.Count(page, `<script id="data-`), "the others have their pages")
}
