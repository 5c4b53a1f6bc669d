package viewer_test

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/e2e/internal/browser"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

const oom = testdata + "oom.pickle"

// TestCommand opens the pages that segalloc view serves and writes.
func TestCommand(t *testing.T) {
	b := browser.Start(t)
	segalloc := buildCommand(t)
	t.Run("served and saved", func(t *testing.T) { testServedAndSaved(t, b, segalloc) })
	t.Run("the communicators of each moment of a replay", func(t *testing.T) { testCommunicatorsOfAReplay(t, b, segalloc) })
	t.Run("a job", func(t *testing.T) { testJob(t, b, segalloc) })
}

// command is the path of a build of segalloc.
type command string

func buildCommand(t *testing.T) command {
	path := filepath.Join(t.TempDir(), "segalloc")
	out, err := exec.CommandContext(t.Context(), "go", "build", "-C", "../..", "-buildvcs=false", "-o", path, "./cmd/segalloc").CombinedOutput()
	require.NoError(t, err, "%s", out)
	return command(path)
}

// run returns the command's standard output. The command must succeed.
func (c command) run(t *testing.T, args ...string) string {
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), string(c), args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(t, err, &stderr)
	return string(out)
}

// serve runs segalloc view until the test ends, and returns the address that it prints.
func (c command) serve(t *testing.T, args ...string) string {
	cmd := exec.Command(string(c), append([]string{"view"}, args...)...)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		assert.NoError(t, cmd.Process.Signal(os.Interrupt))
		assert.NoError(t, cmd.Wait())
	})
	line, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	return strings.TrimSpace(line)
}

func testServedAndSaved(t *testing.T, b *browser.Browser, segalloc command) {
	file := filepath.Join(t.TempDir(), "oom.html")
	assert.Empty(t, segalloc.run(t, "view", oom, "--limit", "3GiB", "--out", file))

	for _, address := range []string{segalloc.serve(t, oom, "--limit", "3GiB"), "file://" + file} {
		p := b.NewPage(t)
		p.Load(address)
		p.Run("await ready")
		assert.Equal(t, "oom.pickle", p.Text("h1"))
		assert.Contains(t, p.Text("#event"), "a request for 900 MiB failed")
		assert.Equal(t, 3<<30, browser.Eval[int](p, "app.history.limit"))
		assert.Equal(t, []string{address}, p.Requests())
		assert.Empty(t, p.Complaints())
	}

	p := b.NewPage(t)
	p.Load(segalloc.serve(t, oom, "--request", "777MiB"))
	p.Run("await ready")
	assert.Contains(t, p.Text("#summary"), "777 MiB")
}

func testCommunicatorsOfAReplay(t *testing.T, b *browser.Browser, segalloc command) {
	out := filepath.Join(t.TempDir(), "replay.pickle")
	segalloc.run(t, "replay", "--backend", "sim", "--comms", "2", "--out", out)
	p := b.NewPage(t)
	p.Load(segalloc.serve(t, out))
	p.Run("await ready")

	p.Press("p")
	p.Click(browser.Eval[browser.Point](p, `(({map, scene}) => {
		const largest = scene.mapped.reduce((x, y) => x.size > y.size ? x : y), box = map.boxOf(largest.position), r = map.canvas.getBoundingClientRect();
		return {x: r.x + map.x(box, largest.position + largest.size / 2), y: r.y + box.top + 5};
	})(app)`))
	assert.Regexp(t, `Registered\s+local rank 0 of 1\s+local rank 0 of 1 \(2\)\n`, p.Text("#details"))
	assert.NotRegexp(t, "not known|as of the snapshot", p.Text("main"))

	// Each communicator holds all that is reserved, other than while a segment is being made or given back.
	p.Press("/")
	p.Type("local rank 0 of 1 (2)")
	assert.Contains(t, p.Text("#matches"), p.Text("#totals > :nth-child(2) b"))
	assert.Empty(t, browser.Eval[[]int](p, `(({history, matches}) => [...history.reserved.values.keys()].filter(m =>
		history.action(m - 1) === 'alloc' && matches.series.values[m] !== history.reserved.values[m]))(app)`))
	assert.Empty(t, p.Complaints())
}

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

func testJob(t *testing.T, b *browser.Browser, segalloc command) {
	dir := jobToView(t, 20)
	bundle := filepath.Join(t.TempDir(), "job.html")
	segalloc.run(t, "view", dir, "--out", bundle)

	for address, pages := range map[string]int{segalloc.serve(t, dir): 20, "file://" + bundle: 16} {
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
		for _, request := range p.Requests() {
			assert.True(t, strings.HasPrefix(request, address), request)
		}
		assert.Empty(t, p.Complaints())
	}
}
