package cli_test

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/cli"
	"github.com/segalloc/segalloc/internal/browser"
)

// viewing runs view until the test ends, and returns the address that it prints.
func viewing(t *testing.T, args ...string) *url.URL {
	r, w := io.Pipe()
	code := make(chan int, 1)
	ctx, stop := context.WithCancel(t.Context())
	go func() {
		code <- cli.Run(ctx, append([]string{"view"}, args...), nil, w, io.Discard)
		_ = w.Close()
	}()
	t.Cleanup(func() {
		stop()
		assert.Zero(t, <-code)
	})
	line, err := bufio.NewReader(r).ReadString('\n')
	require.NoError(t, err)
	address, err := url.Parse(strings.TrimSpace(line))
	require.NoError(t, err)
	return address
}

func TestViewServesOnlyItsOwnAddress(t *testing.T) {
	address := viewing(t, oom)
	assert.Equal(t, "127.0.0.1", address.Hostname())
	assert.NotEqual(t, address.Path, viewing(t, oom).Path)
	_, page, _ := run(t, "", "view", oom, "-o", "-")
	require.Contains(t, page, "<!doctype html>")

	for _, c := range []struct {
		method, host, path string
		status             int
	}{
		{"GET", address.Host, address.Path, http.StatusOK},
		{"GET", "localhost:9999", address.Path, http.StatusOK}, // through ssh -L
		{"GET", "[::1]:9999", address.Path, http.StatusOK},
		{"GET", "rebound.invalid:" + address.Port(), address.Path, http.StatusForbidden},
		{"GET", "localhost.invalid", address.Path, http.StatusForbidden},
		{"GET", address.Host, "/", http.StatusNotFound},
		{"GET", address.Host, address.Path[:10], http.StatusNotFound},
		{"POST", address.Host, address.Path, http.StatusMethodNotAllowed},
	} {
		request, err := http.NewRequestWithContext(t.Context(), c.method, "http://"+address.Host+c.path, nil)
		require.NoError(t, err)
		request.Host = c.host // only the header: the request goes to our server
		response, err := new(http.Transport).RoundTrip(request)
		require.NoError(t, err)
		body, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		assert.Equal(t, c.status, response.StatusCode, c)
		assert.Equal(t, c.status == http.StatusOK, string(body) == page, c)
	}
}

func TestViewInABrowser(t *testing.T) {
	file := filepath.Join(t.TempDir(), "oom.html")
	code, stdout, stderr := run(t, "", "view", oom, "--limit", "3GiB", "--out", file)
	require.Zero(t, code, stderr)
	assert.Empty(t, stdout)

	b := browser.Start(t)
	for _, address := range []string{viewing(t, oom, "--limit", "3GiB").String(), "file://" + file} {
		p := b.NewPage(t)
		p.Load(address)
		p.Run("await ready")
		assert.Equal(t, "oom.pickle", p.Text("h1"))
		assert.Contains(t, p.Text("#event"), "a request for 900 MiB failed")
		assert.Equal(t, 3<<30, browser.Eval[int](p, "app.history.limit"))
		assert.Equal(t, []string{address}, p.Requests)
		assert.Empty(t, p.Complaints)
	}

	p := b.NewPage(t)
	p.Load(viewing(t, oom, "--request", "777MiB").String())
	p.Run("await ready")
	assert.Contains(t, p.Text("#summary"), "777 MiB")
}

func TestViewOfAReplayHasTheCommunicatorsOfEachMoment(t *testing.T) {
	out := filepath.Join(t.TempDir(), "replay.pickle")
	code, _, stderr := run(t, "", "replay", "--backend", "sim", "--comms", "2", "--out", out)
	require.Zero(t, code, stderr)
	p := browser.Start(t).NewPage(t)
	p.Load(viewing(t, out).String())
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
	assert.Empty(t, p.Complaints)
}

func TestViewMistakes(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { assert.NoError(t, taken.Close()) }()
	_, port, _ := net.SplitHostPort(taken.Addr().String())
	dir := t.TempDir()
	input, out := filepath.Join(dir, "input"), filepath.Join(dir, "out.html")
	require.NoError(t, os.WriteFile(input, []byte("not a snapshot"), 0o600))

	for _, c := range []struct {
		args []string
		code int
		says string
	}{
		{[]string{oom, "--port", port}, 1, "choose another --port"},
		{[]string{oom, "--port", "70000"}, 2, "--port"},
		{[]string{oom, "--port", "1", "-o", out}, 2, "cannot go with --port"},
		{[]string{oom, "-o", ""}, 2, "needs the name of a file"},
		{[]string{oom, "--device", "5", "-o", out}, 4, "nothing of device 5"},
		{[]string{input, "-o", input}, 2, "would replace the snapshot"},
		{[]string{input, "-o", out}, 1, input},
	} {
		code, stdout, stderr := run(t, "", append([]string{"view"}, c.args...)...)
		assert.Equal(t, c.code, code, c.args)
		assert.Contains(t, stderr, c.says)
		assert.Empty(t, stdout)
	}
	assert.NoFileExists(t, out)
}
