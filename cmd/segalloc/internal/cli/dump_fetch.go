package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

// parseURL also takes host:port/path, and :port/path for this machine.
func parseURL(text string) (*url.URL, error) {
	const example = "such as localhost:6060/debug/segalloc"
	if before, _, found := strings.Cut(text, "://"); !found || strings.ContainsAny(before, "/?") {
		text = "http://" + text
	}
	u, err := url.Parse(text)
	switch {
	case err != nil: // its own text would show a password
		return nil, fmt.Errorf("%w: give a URL, %s", errors.Unwrap(err), example)
	case u.Scheme != "http" && u.Scheme != "https":
		return nil, fmt.Errorf("the scheme is %q: give an http or https URL", u.Scheme)
	case strings.Trim(u.Host, ".:-") == "":
		return nil, errors.New("there is no host: give the URL of a running program, " + example)
	case u.Hostname() == "":
		u.Host = net.JoinHostPort("localhost", u.Port())
	}
	return u, nil
}

// fetch returns the whole snapshot at u. Its errors may quote the server.
func fetch(cmd *cobra.Command, u *url.URL, timeout time.Duration) (*snapshot.Snapshot, error) {
	p := newProgress(cmd, "fetching "+u.Redacted())
	defer p.stop()
	ctx := cmd.Context()
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	snap, err := download(ctx, u, p)
	switch {
	case err == nil:
		return snap, nil
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return nil, fmt.Errorf("no whole snapshot came within %v; --timeout allows more", timeout)
	case errors.Is(err, syscall.ECONNREFUSED):
		return nil, errors.New("the connection was refused: is the program running, and does it serve HTTP on that port?")
	}
	if failed, ok := errors.AsType[*url.Error](err); ok {
		err = failed.Err
	}
	return nil, err
}

func download(ctx context.Context, u *url.URL, p *progress) (*snapshot.Snapshot, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, u.String(), nil)
	if err != nil {
		return nil, err
	}
	request.Close = true
	// Asking by hand leaves the body compressed, for a reader that has limits.
	request.Header.Set("Accept-Encoding", "gzip")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }() // it was only read
	if err := checkResponse(response); err != nil {
		return nil, err
	}
	body := &bodyReader{in: response.Body}
	snap, err := snapfile.Read(&watchedReader{ctx: ctx, in: body, size: response.ContentLength, progress: p})
	switch {
	case body.err != nil:
		return nil, fmt.Errorf("the answer was cut off after %d bytes: %w", body.bytes, body.err)
	case err != nil:
		return nil, fmt.Errorf("the answer is not a whole snapshot: %w", err)
	case len(snap.Devices)+len(snap.Segments)+len(snap.Traces) == 0: // any empty list reads as one
		return nil, errors.New("the answer has no device, segment or event: " + wherePath)
	}
	return snap, nil
}

const wherePath = "give the path at which the program has mounted dump.Handler"

func checkResponse(r *http.Response) error {
	kind := strings.ToLower(r.Header.Get("Content-Type"))
	switch {
	case r.StatusCode == http.StatusOK && strings.HasPrefix(kind, "text/html"):
		return errors.New("the answer is a web page, not a snapshot: " + wherePath)
	case r.StatusCode == http.StatusOK:
		return nil
	}
	text := strings.TrimSpace(fmt.Sprint("the server answered ", r.StatusCode, " ", http.StatusText(r.StatusCode)))
	if r.StatusCode == http.StatusNotFound {
		text += ": " + wherePath
	} else if strings.HasPrefix(kind, "text/plain") && r.Header.Get("Content-Encoding") == "" {
		start, _ := io.ReadAll(io.LimitReader(r.Body, 200)) // the status says enough without it
		if line, _, _ := strings.Cut(strings.TrimSpace(string(start)), "\n"); line != "" {
			text += ": " + line
		}
	}
	return errors.New(text)
}

// bodyReader tells a connection that broke from a file that is damaged.
type bodyReader struct {
	in    io.Reader
	bytes int64
	err   error
}

func (r *bodyReader) Read(p []byte) (int, error) {
	n, err := r.in.Read(p)
	if r.bytes += int64(n); err != nil && !errors.Is(err, io.EOF) {
		r.err = err
	}
	return n, err
}
