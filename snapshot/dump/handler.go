package dump

import (
	"cmp"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/segalloc/segalloc/internal/autodump"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

const (
	mostRequests = 2                // served at once; each holds a copy of the history
	longestQueue = 10 * time.Second // the wait of the others
	longestStall = 30 * time.Second // of a client that has stopped reading
)

// Handler returns a handler that answers GET with a snapshot of src, for the program to mount
// at a path of its choice. The package opens no port and adds no route.
// The handler checks no credentials, so serve it on loopback or behind your own check.
//
// The query's format is pickle, the default, json, pickle.gz or json.gz. The first two are
// compressed on the way if the client accepts gzip. Any other format gets status 400.
// HEAD takes no snapshot, and other methods get status 405.
//
// Allocation pauses while the snapshot is taken, and not while it is sent. Two requests are
// served at once; others wait for up to 10 seconds, and then get status 503. A client that
// stops reading for 30 seconds is cut off, and that bound replaces the server's WriteTimeout.
func Handler(src Source) http.Handler {
	return &handler{src: src, places: make(chan struct{}, mostRequests)}
}

type handler struct {
	src    Source
	places chan struct{}
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Cache-Control", "no-store")
	name := cmp.Or(r.URL.Query().Get("format"), "pickle")
	format := snapfile.FormatOf("snapshot." + name)
	switch {
	case r.Method != http.MethodGet && r.Method != http.MethodHead:
		w.Header().Set("Allow", "GET, HEAD")
		http.Error(w, "only GET and HEAD are served", http.StatusMethodNotAllowed)
	case autodump.Extension(format) != name:
		http.Error(w, "format must be pickle, json, pickle.gz or json.gz", http.StatusBadRequest)
	case autodump.Missing(h.src):
		http.Error(w, "the handler was given nothing to dump", http.StatusInternalServerError)
	case r.Method == http.MethodHead:
		describe(w.Header(), r, format)
	default:
		queue := time.NewTimer(longestQueue)
		defer queue.Stop()
		select {
		case h.places <- struct{}{}:
			defer func() { <-h.places }()
			h.send(w, r, format)
		case <-queue.C:
			w.Header().Set("Retry-After", "10")
			http.Error(w, "other snapshots are being sent; try again", http.StatusServiceUnavailable)
		case <-r.Context().Done():
			http.Error(w, "the request ended while it waited for its turn", http.StatusServiceUnavailable)
		}
	}
}

func (h *handler) send(w http.ResponseWriter, r *http.Request, format snapfile.Format) {
	out := &response{w: w}
	err := snapfile.Write(out, h.src.Snapshot(), describe(w.Header(), r, format))
	if err == nil {
		return
	}
	h.src.Logger().Warn("cannot send a snapshot", "client", r.RemoteAddr, "error", err)
	if !out.begun { // otherwise the client has a part of a file, which no reader takes for a whole one
		w.Header().Del("Content-Disposition")
		w.Header().Del("Content-Encoding")
		http.Error(w, err.Error(), http.StatusInternalServerError)
	}
}

// describe sets the headers of a file in a format, and returns the format to send it in.
func describe(header http.Header, r *http.Request, format snapfile.Format) snapfile.Format {
	kind := "application/octet-stream"
	if format.Gzip {
		kind = "application/gzip"
	} else if format.JSON {
		kind = "application/json"
	}
	header.Set("Content-Type", kind)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Content-Disposition", fmt.Sprintf("attachment; filename=%q", autodump.FileName("http", nil, format)))
	header.Add("Vary", "Accept-Encoding")
	if !format.Gzip && acceptsGzip(r) {
		header.Set("Content-Encoding", "gzip")
		format.Gzip = true
	}
	return format
}

func acceptsGzip(r *http.Request) bool {
	list := strings.ToLower(strings.Join(r.Header.Values("Accept-Encoding"), ","))
	for item := range strings.SplitSeq(strings.ReplaceAll(list, " ", ""), ",") {
		if coding, weight, _ := strings.Cut(item, ";q="); coding == "gzip" {
			q, err := strconv.ParseFloat(cmp.Or(weight, "1"), 64)
			return err == nil && q > 0
		}
	}
	return false
}

// response gives each write a deadline, where the server has them.
type response struct {
	w     http.ResponseWriter
	begun bool
}

func (r *response) Write(p []byte) (int, error) {
	r.begun = true
	_ = http.NewResponseController(r.w).SetWriteDeadline(time.Now().Add(longestStall))
	return r.w.Write(p)
}
