package cli_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/snapshot/dump"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

// dumpServer returns the host and port of a program with one block, and some other paths.
func dumpServer(t *testing.T) (address string, server *httptest.Server) {
	mem, err := segalloc.Open(segalloc.Sim, 0, alloc.WithHistory(100))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, mem.Close()) })
	_, err = mem.Alloc(1024, nil)
	require.NoError(t, err)
	var whole bytes.Buffer
	require.NoError(t, snapfile.Write(&whole, mem.Snapshot(), snapfile.Format{}))

	mux := http.NewServeMux()
	mux.Handle("/snapshot", dump.Handler(mem))
	for path, body := range map[string]string{"/page": "<html>hello", "/list": "[]", "/text": "\x1b[2Jhello", "/nothing": "", "/half": whole.String()[:200]} {
		mux.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte(body)) })
	}
	mux.HandleFunc("/cut", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", fmt.Sprint(whole.Len()))
		_, _ = w.Write(whole.Bytes()[:200])
	})
	mux.HandleFunc("/rude", func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "no\x1b[2J\u202e\nmore", http.StatusForbidden)
	})
	mux.HandleFunc("/stall", func(w http.ResponseWriter, r *http.Request) {
		_, _ = w.Write(whole.Bytes()[:200])
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	})
	server = httptest.NewServer(mux)
	t.Cleanup(server.Close)
	return server.Listener.Addr().String(), server
}

func TestDumpFetches(t *testing.T) {
	address, _ := dumpServer(t)
	t.Chdir(t.TempDir())
	for range 2 {
		code, stdout, stderr := run(t, "", "dump", address+"/snapshot")
		require.Zero(t, code, stderr)
		assert.Regexp(t, `^Wrote segalloc-127-0-0-1-\d+-\d{8}T\d{6}Z(-2)?\.pickle \(.*\): 1 segment, 2 MiB reserved, 1 KiB allocated, \d events\.\n$`, stdout)
	}
	files, err := filepath.Glob("*")
	require.NoError(t, err)
	assert.Len(t, files, 2, "the second does not replace the first")

	code, stdout, stderr := run(t, "", "dump", "http://me:secret@"+address+"/snapshot", "-o", "out.json", "--json")
	require.Zero(t, code, stderr)
	text, err := os.ReadFile("out.json")
	require.NoError(t, err)
	assert.True(t, json.Valid(text))
	assert.JSONEq(t, fmt.Sprintf(`{"url": "http://me:xxxxx@%s/snapshot", "file": "out.json", "file_bytes": %d,
		"segments": 1, "reserved_bytes": 2097152, "allocated_bytes": 1024, "events": 5, "dropped_events": 0}`, address, len(text)), stdout)

	for query, first := range map[string]byte{"": 0x80, "?format=json": '{', "?format=pickle.gz": 0x1f} {
		code, stdout, stderr = run(t, "", "dump", strings.TrimPrefix(address, "127.0.0.1")+"/snapshot"+query, "-o", "-")
		require.Zero(t, code, stderr)
		assert.Empty(t, stderr)
		assert.Equal(t, first, stdout[0])
		_, stdout, _ = run(t, stdout, "stats", "-", "--json")
		assert.Contains(t, stdout, `"allocated_bytes": 1024`)
	}
}

func TestDumpFailsClearlyAndLeavesNothing(t *testing.T) {
	address, server := dumpServer(t)
	t.Chdir(t.TempDir())
	check := func(args string, code int, want string) {
		got, stdout, stderr := run(t, "", strings.Fields("dump "+args)...)
		assert.Equal(t, code, got, args)
		assert.Contains(t, stderr, want)
		assert.NotRegexp(t, "[\x1b\u202e]|secret", stderr)
		assert.Empty(t, stdout)
	}
	check("me:secret@"+address, 1, "404 Not Found: give the path")
	check(address+"/page", 1, "a web page")
	check(address+"/list", 1, "no device, segment or event")
	check(address+"/text", 1, "not a whole snapshot")
	check(address+"/nothing", 1, "not a whole snapshot")
	check(address+"/half -o -", 1, "not a whole snapshot")
	check(address+"/cut", 1, "cut off after 200 bytes")
	check(address+"/rude", 1, `403 Forbidden: no\x1b[2J\u202e`)
	check(address+"/stall --timeout 50ms", 1, "within 50ms")
	check(address+"/snapshot?format=xml", 1, "400 Bad Request: format must be")
	check(address+"/snapshot -o .", 1, "is a directory")
	check(address+"/snapshot --timeout -1s", 2, "negative")
	check("ftp://"+address+"/snapshot", 2, "http or https")
	check("./snapshot.pickle", 2, "no host")
	check("me:secret@"+address+"x/snapshot", 2, "invalid port")
	server.Close()
	check(address+"/snapshot", 1, "is the program running")
	left, err := os.ReadDir(".")
	require.NoError(t, err)
	assert.Empty(t, left)
}
