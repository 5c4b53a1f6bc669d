// Package browser gives tests a page in headless Chromium, through chromedp. Each step fails the test if the browser reports an error.
package browser

import (
	"context"
	"os"
	"os/exec"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/require"
)

// pathVariable names the browser to use in place of the one on PATH.
const pathVariable = "SEGALLOC_CHROMIUM"

// Browser is a running Chromium.
type Browser struct{ ctx context.Context }

// Start starts a browser with an empty profile, and ends it with the test.
// The browser is driven over a pipe, and can reach no host but 127.0.0.1.
func Start(t testing.TB) *Browser {
	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(find(t)),
		chromedp.DisableGPU,
		chromedp.Flag("disable-quic", true),
		chromedp.Flag("disable-component-update", true),
		chromedp.Flag("no-proxy-server", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
		chromedp.Flag("disable-lcd-text", true),
	)
	// The test's own context ends before its cleanup functions run, and those still use their pages.
	ctx, stopProcess := chromedp.NewExecAllocator(context.WithoutCancel(t.Context()), options...)
	t.Cleanup(stopProcess)
	ctx, closeBrowser := chromedp.NewContext(ctx)
	t.Cleanup(closeBrowser)
	require.NoError(t, chromedp.Do(ctx))
	return &Browser{ctx}
}

func find(t testing.TB) string {
	if path := os.Getenv(pathVariable); path != "" {
		return path
	}
	for _, name := range []string{"chromium", "chromium-browser", "google-chrome"} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	t.Fatalf("this test needs Chromium or Chrome: put it on PATH, or set %s to its path", pathVariable)
	return ""
}
