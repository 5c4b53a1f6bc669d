package browser

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// Page is a tab. Its methods fail the test if the browser does.
type Page struct {
	// Requests has the address of everything that the page has asked for, itself included, other than data: addresses.
	Requests []string
	// Complaints has its exceptions, dialogs and console messages, and what its policy has refused.
	Complaints []string

	t       testing.TB
	browser *Browser
	session string
	loaded  bool
}

// NewPage opens an empty tab of 1440 by 900, which is closed with the test.
func (b *Browser) NewPage(t testing.TB) *Page {
	var made struct{ TargetID, SessionID string }
	require.NoError(t, b.call("", "Target.createTarget", params{"url": "about:blank"}, &made))
	require.NoError(t, b.call("", "Target.attachToTarget", params{"targetId": made.TargetID, "flatten": true}, &made))
	p := &Page{t: t, browser: b, session: made.SessionID}
	b.pages[p.session] = p
	t.Cleanup(func() {
		delete(b.pages, p.session)
		require.NoError(t, b.call("", "Target.closeTarget", params{"targetId": made.TargetID}, nil))
	})
	for _, domain := range []string{"Page", "Network", "Runtime", "Log"} {
		p.call(domain+".enable", nil, nil)
	}
	p.Resize(1440, 900, 1)
	return p
}

func (p *Page) call(method string, args params, result any) {
	p.t.Helper()
	require.NoError(p.t, p.browser.call(p.session, method, args, result))
}

func (p *Page) observe(m message) error {
	switch m.Method {
	case "Page.loadEventFired":
		p.loaded = true
	case "Network.requestWillBeSent", "Network.webSocketCreated":
		var event struct {
			URL     string
			Request struct{ URL string }
		}
		if err := json.Unmarshal(m.Params, &event); err != nil {
			return err
		}
		if url := event.URL + event.Request.URL; !strings.HasPrefix(url, "data:") {
			p.Requests = append(p.Requests, url)
		}
	case "Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded", "Page.javascriptDialogOpening":
		p.Complaints = append(p.Complaints, string(m.Params))
	}
	return nil
}

// Resize sets the size of the window, and the number of the screen's pixels to one of the page's.
func (p *Page) Resize(width, height int, ratio float64) {
	p.call("Emulation.setDeviceMetricsOverride", params{"width": width, "height": height, "deviceScaleFactor": ratio, "mobile": false}, nil)
}

// Load goes to url, and waits until it has loaded.
func (p *Page) Load(url string) {
	p.t.Helper()
	var result struct{ ErrorText string }
	p.loaded = false
	p.call("Page.navigate", params{"url": url}, &result)
	require.Empty(p.t, result.ErrorText)
	p.awaitLoad()
}

// Reload loads the page again from its present address.
func (p *Page) Reload() {
	p.t.Helper()
	p.loaded = false
	p.call("Page.reload", nil, nil)
	p.awaitLoad()
}

// Follow clicks a link, and waits until the page that it leads to has loaded.
func (p *Page) Follow(link Point) {
	p.t.Helper()
	left := params{"button": "left", "clickCount": 1}
	p.loaded = false
	p.mouse("mousePressed", link, Plain, left)
	p.mouse("mouseReleased", link, Plain, left)
	p.awaitLoad()
}

func (p *Page) awaitLoad() {
	p.t.Helper()
	for !p.loaded {
		_, err := p.browser.next()
		require.NoError(p.t, err)
	}
}

// Eval returns the value of some JavaScript, or what it promises.
func Eval[T any](p *Page, script string) T {
	p.t.Helper()
	var answer struct {
		Result           struct{ Value T }
		ExceptionDetails json.RawMessage
	}
	p.call("Runtime.evaluate", params{"expression": script, "returnByValue": true, "awaitPromise": true}, &answer)
	require.Empty(p.t, string(answer.ExceptionDetails), script)
	return answer.Result.Value
}

// Run runs some JavaScript, and waits until the page has drawn its next frame.
func (p *Page) Run(script string) {
	p.t.Helper()
	Eval[struct{}](p, "(async () => {"+script+"; await new Promise(requestAnimationFrame) })()")
}

// Await waits until some JavaScript is true. It is for what the browser does in its own time, such as scrolling.
func (p *Page) Await(condition string) {
	p.t.Helper()
	p.Run("while (!(" + condition + ")) await new Promise(requestAnimationFrame)")
}

// Text returns the text that the first element to match a selector shows.
func (p *Page) Text(selector string) string {
	p.t.Helper()
	return Eval[string](p, query(selector)+".innerText")
}

func query(selector string) string {
	quoted, _ := json.Marshal(selector) // a string always encodes
	return "document.querySelector(" + string(quoted) + ")"
}

// Screenshot returns the window as a PNG file.
func (p *Page) Screenshot() []byte {
	var shot struct{ Data []byte }
	p.call("Page.captureScreenshot", nil, &shot)
	return shot.Data
}
