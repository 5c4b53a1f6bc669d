package cli

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
)

// pageSource returns the page that a request asks for.
type pageSource func(*http.Request) ([]byte, error)

// errNoSuchPage is a pageSource's answer to a query that names nothing.
var errNoSuchPage = errors.New("the job has no such file")

// servePages prints an address, and serves pages there until a signal comes or the command's context ends.
func servePages(cmd *cobra.Command, port uint16, pages pageSource) error {
	ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: int(port)})
	if err != nil {
		return fmt.Errorf("%w; choose another --port, or leave it out", err)
	}
	// Every user of this machine can reach the port, so the path is a secret.
	path := "/" + strings.ToLower(rand.Text())
	server := &http.Server{Handler: pageHandler(path, pages), ReadHeaderTimeout: 10 * time.Second}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()

	if _, err := fmt.Fprintf(cmd.OutOrStdout(), "http://%v%s\n", listener.Addr(), path); err != nil {
		return errors.Join(err, listener.Close())
	}
	cmd.PrintErrln("Open that address in a browser. Ctrl-C stops serving it.")
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func pageHandler(path string, pages pageSource) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		// A site that points its own name at 127.0.0.1 is refused. The port may be any, for the sake of ssh -L.
		host := (&url.URL{Host: r.Host}).Hostname()
		switch {
		case !strings.EqualFold(host, "localhost") && !net.ParseIP(host).IsLoopback():
			http.Error(w, "This page is served only as localhost or 127.0.0.1.", http.StatusForbidden)
		case subtle.ConstantTimeCompare([]byte(r.URL.Path), []byte(path)) != 1:
			http.Error(w, "Open the whole address that segalloc view printed.", http.StatusNotFound)
		case r.Method != http.MethodGet && r.Method != http.MethodHead:
			w.Header().Set("Allow", "GET, HEAD")
			http.Error(w, "This page can only be read.", http.StatusMethodNotAllowed)
		default:
			sendPage(w, r, pages)
		}
	}
}

func sendPage(w http.ResponseWriter, r *http.Request, pages pageSource) {
	page, err := pages(r)
	switch {
	case errors.Is(err, errNoSuchPage):
		http.Error(w, "The job has no such file.", http.StatusNotFound)
	case err != nil:
		http.Error(w, "This page cannot be made: "+err.Error(), http.StatusInternalServerError)
	default:
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		w.Header().Set("Cache-Control", "no-store")
		w.Header().Set("Content-Security-Policy", "frame-ancestors 'none'") // the page has the rest
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(page))
	}
}
