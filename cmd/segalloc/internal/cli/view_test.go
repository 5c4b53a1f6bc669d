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
