package dump_test

import (
	"bytes"
	"compress/gzip"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/snapshot/dump"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

func ask(h http.Handler, method, target, accept string) *httptest.ResponseRecorder {
	w, r := httptest.NewRecorder(), httptest.NewRequest(method, target, nil)
	r.Header.Set("Accept-Encoding", accept)
	h.ServeHTTP(w, r)
	return w
}

func TestHandlerFormats(t *testing.T) {
	mem, _ := open(t)
	h := dump.Handler(mem)
	for _, c := range []struct {
		query, accept, kind, encoding string
		first                         byte
	}{
		{"", "", "application/octet-stream", "", 0x80},
		{"?format=pickle", "br, GZIP;q=0.5", "application/octet-stream", "gzip", 0x80},
		{"?format=json", "gzip; q=0", "application/json", "", '{'},
		{"?format=json", "gzip", "application/json", "gzip", '{'},
		{"?format=json.gz", "gzip", "application/gzip", "", 0x1f},
	} {
		w := ask(h, http.MethodGet, "/"+c.query, c.accept)
		require.Equal(t, http.StatusOK, w.Code)
		assert.Equal(t, c.kind, w.Header().Get("Content-Type"))
		require.Equal(t, c.encoding, w.Header().Get("Content-Encoding"))
		body := w.Body.Bytes()
		if c.encoding != "" {
			in, err := gzip.NewReader(w.Body)
			require.NoError(t, err)
			body, err = io.ReadAll(in)
			require.NoError(t, err)
		}
		assert.Equal(t, c.first, body[0], c)
		snap, err := snapfile.Read(bytes.NewReader(body))
		require.NoError(t, err)
		assert.Equal(t, []string{"card"}, snap.Segments[0].Registered)
	}
}

func TestHandlerTakesNoSnapshotUnlessItSendsOne(t *testing.T) {
	mem, _ := open(t)
	mem.Subscribe(func(trace.Event) { t.Error("a snapshot was taken") }, trace.Snapshot)
	h := dump.Handler(mem)
	head := ask(h, http.MethodHead, "/?format=json", "")
	assert.Equal(t, http.StatusOK, head.Code)
	assert.Regexp(t, `^attachment; filename="segalloc-.*\.json"$`, head.Header().Get("Content-Disposition"))
	post := ask(h, http.MethodPost, "/", "")
	assert.Equal(t, http.StatusMethodNotAllowed, post.Code)
	assert.Equal(t, "GET, HEAD", post.Header().Get("Allow"))
	assert.Equal(t, http.StatusBadRequest, ask(h, http.MethodGet, "/?format=x.json", "").Code)
	for _, src := range []dump.Source{nil, (*segalloc.Memory)(nil)} {
		assert.Equal(t, http.StatusInternalServerError, ask(dump.Handler(src), http.MethodGet, "/", "").Code)
	}
}

// stalled is a client that reads nothing.
type stalled struct {
	http.ResponseWriter
	deadline time.Time
}

func (s *stalled) SetWriteDeadline(t time.Time) error {
	s.deadline = t
	return nil
}

func (s *stalled) Write([]byte) (int, error) {
	if s.deadline.IsZero() {
		select {}
	}
	time.Sleep(time.Until(s.deadline))
	return 0, os.ErrDeadlineExceeded
}

func TestSlowClientsHoldUpOnlyOtherClientsAndNotForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mem, _ := open(t)
		h := dump.Handler(mem)
		for range 2 {
			go h.ServeHTTP(&stalled{ResponseWriter: httptest.NewRecorder()}, httptest.NewRequest(http.MethodGet, "/", nil))
		}
		synctest.Wait()
		began := time.Now()
		_, err := mem.Alloc(1, nil)
		require.NoError(t, err)
		assert.Zero(t, time.Since(began))
		assert.Equal(t, http.StatusServiceUnavailable, ask(h, http.MethodGet, "/", "").Code)
		time.Sleep(15 * time.Second)
		assert.Equal(t, http.StatusOK, ask(h, http.MethodGet, "/", "").Code)
		assert.Equal(t, 30*time.Second, time.Since(began))
	})
}
