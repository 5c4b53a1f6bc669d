package browser

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/cdproto/page"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/require"
)

// stepTimeout is how long the browser may take over one step, on a busy machine.
const stepTimeout = 2 * time.Minute

// Page is a tab.
type Page struct {
	t   testing.TB
	ctx context.Context

	mu         sync.Mutex // chromedp delivers events on its own goroutine
	requests   []string
	complaints []string
}

// NewPage opens an empty tab of 1440 by 900, which is closed with the test.
func (b *Browser) NewPage(t testing.TB) *Page {
	p := &Page{t: t}
	ctx, closeTab := chromedp.NewContext(b.ctx, chromedp.WithListener(p.observe))
	t.Cleanup(closeTab)
	// A tab lives as long as the context of its first step, so that step has no timeout.
	require.NoError(t, chromedp.Do(ctx))
	p.ctx = ctx
	p.Resize(1440, 900, 1)
	return p
}

func (p *Page) observe(event any) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch e := event.(type) {
	case *network.EventRequestWillBeSent:
		if !strings.HasPrefix(e.Request.URL, "data:") {
			p.requests = append(p.requests, e.Request.URL)
		}
	case *network.EventWebSocketCreated:
		p.requests = append(p.requests, e.URL)
	case *runtime.EventExceptionThrown, *runtime.EventConsoleAPICalled, *log.EventEntryAdded, *page.EventJavascriptDialogOpening:
		text, _ := json.Marshal(e) // The event was decoded from JSON.
		p.complaints = append(p.complaints, string(text))
	}
}

// Requests returns the address of everything that the page has asked for, itself included, other than data: addresses.
func (p *Page) Requests() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.requests)
}

// Complaints returns the page's exceptions, dialogs and console messages, and what its content security policy has refused.
func (p *Page) Complaints() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.complaints)
}

func run[T any](p *Page, action chromedp.Action[T], message ...any) T {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.ctx, stepTimeout)
	defer cancel()
	result, err := chromedp.Run(ctx, action)
	require.NoError(p.t, err, message...)
	return result
}

// Resize sets the size of the window, and the number of the screen's pixels to one of the page's.
func (p *Page) Resize(width, height int, ratio float64) {
	run(p, chromedp.EmulateViewport(int64(width), int64(height), chromedp.EmulateScale(ratio)))
}

// Load goes to url, and waits until it has loaded.
func (p *Page) Load(url string) {
	p.t.Helper()
	run(p, chromedp.Navigate(url), url)
}

// Reload loads the page again from its present address.
func (p *Page) Reload() {
	p.t.Helper()
	run(p, chromedp.Reload())
}

// Eval returns the value of some JavaScript, or what it promises.
func Eval[T any](p *Page, script string) T {
	p.t.Helper()
	return run(p, chromedp.Evaluate[T](script, chromedp.EvalAwaitPromise), script)
}

// Run runs some JavaScript, and waits until the page has drawn its next frame.
func (p *Page) Run(script string) {
	p.t.Helper()
	Eval[chromedp.Void](p, "(async () => {"+script+"; await new Promise(requestAnimationFrame) })()")
}

// Await waits until some JavaScript is true. It is for what the browser does in its own time, such as scrolling.
func (p *Page) Await(condition string) {
	p.t.Helper()
	p.Run("while (!(" + condition + ")) await new Promise(requestAnimationFrame)")
}

// Text returns the text that the first element to match a selector shows.
func (p *Page) Text(selector string) string {
	p.t.Helper()
	return Eval[string](p, fmt.Sprintf("document.querySelector(%q).innerText", selector))
}

// Screenshot returns the window as a PNG file.
func (p *Page) Screenshot() []byte { return run(p, chromedp.CaptureScreenshot()) }
