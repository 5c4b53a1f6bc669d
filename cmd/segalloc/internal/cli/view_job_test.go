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
	"github.com/segalloc/segalloc/internal/browser"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

const hostileFunction = `<img src=x onerror=alert(1)>{{data}}`

// jobToView returns a folder of ranks that each hold 1 GiB, of which the last but one also holds 512 MiB from hostileFunction.
func jobToView(t *testing.T, ranks int) string {
	dir := t.TempDir()
	for rank := range ranks {
		var events []trace.Event
		hold := func(addr device.Ptr, size device.Size, function string) {
			stack := trace.NewStack(trace.Frame{Function: function, File: "model.py", Line: 1})
			events = append(events,
				trace.Event{Action: trace.SegmentAlloc, Addr: addr, Size: size, Stack: stack},
				trace.Event{Action: trace.Alloc, Addr: addr, Size: size, Stack: stack})
		}
		hold(1<<40, device.GiB, "load")
		if rank == ranks-2 {
			hold(2<<40, 512*device.MiB, hostileFunction)
		}
		f, err := os.Create(filepath.Join(dir, fmt.Sprintf("rank%d.pickle", rank)))
		require.NoError(t, err)
		require.NoError(t, snapfile.Write(f, &snapshot.Snapshot{Traces: []snapshot.Trace{{Events: events}}}, snapfile.Format{}))
		require.NoError(t, f.Close())
	}
	return dir
}

func TestViewOfAJobInABrowser(t *testing.T) {
	dir := jobToView(t, 20)
	bundle := filepath.Join(t.TempDir(), "job.html")
	code, _, stderr := run(t, "", "view", dir, "--out", bundle)
	require.Zero(t, code, stderr)

	b := browser.Start(t)
	for address, pages := range map[string]int{viewing(t, dir).String(): 20, "file://" + bundle: 16} {
		p := b.NewPage(t)
		follow := func(selector string) {
			p.Follow(p.Find(selector))
			p.Run("await ready")
		}
		p.Resize(640, 720, 1)
		p.Load(address)
		p.Run("await ready")
		assert.Contains(t, p.Text("#job .summary"), "Rank 18 peaks at 1.50 GiB")
		assert.Contains(t, p.Text(".finding table"), hostileFunction+" (model.py:1)\t512 MiB\t0 B\t+512 MiB")
		assert.Equal(t, 20, browser.Eval[int](p, "byId('files').querySelectorAll('path').length"))
		assert.Equal(t, pages, browser.Eval[int](p, "byId('files').querySelectorAll('.file a').length"))
		assert.Equal(t, pages < 20, strings.Contains(p.Text("#job"), "the pages of only 16 of the 20"))
		assert.LessOrEqual(t, browser.Eval[int](p, "document.documentElement.scrollWidth"), 640)

		p.Click(p.Find("[data-name=peak] a"))
		p.Await("document.querySelector('[aria-sort]')")
		assert.Equal(t, "rank18.pickle", p.Text("#files .file"))
		assert.Regexp(t, `^ok\s*outlier$`, p.Text("#files td:last-child"))

		follow(".finding a")
		assert.Equal(t, "rank18.pickle", p.Text("#title"))
		p.Press("End")
		p.Press("/")
		p.Type("<img")
		p.Reload()
		p.Run("await ready")
		assert.Equal(t, "512 MiB live in 1 block", p.Text("#matches"), "a rank's page keeps its view too")

		follow("#to-job")
		follow("#files .file a")
		assert.Equal(t, "rank0.pickle", p.Text("#title"))
		for _, request := range p.Requests {
			assert.True(t, strings.HasPrefix(request, address), request)
		}
		assert.Empty(t, p.Complaints)
	}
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
