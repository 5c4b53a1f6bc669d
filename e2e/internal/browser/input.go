package browser

import (
	"context"
	"fmt"

	"github.com/chromedp/cdproto/cdp"
	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/cdproto/page"
	"github.com/chromedp/chromedp"
)

// Point is a place in the window.
type Point struct {
	X float64 `json:"x"`
	Y float64 `json:"y"`
}

// The keys that can be held down.
const (
	Plain = chromedp.ModifierNone
	Ctrl  = chromedp.ModifierCtrl
	Shift = chromedp.ModifierShift
)

// Find scrolls to the first element that matches a selector, and returns its middle.
func (p *Page) Find(selector string) Point {
	p.t.Helper()
	return Eval[Point](p, fmt.Sprintf(`(e => {
		const middle = () => (r => ({x: r.x + r.width / 2, y: r.y + r.height / 2}))(e.getBoundingClientRect());
		// What is fixed to an edge of the window may cover the element there.
		for (const block of ['nearest', 'center']) {
			if (!e.contains(document.elementFromPoint(middle().x, middle().y))) e.scrollIntoView({block});
		}
		return middle();
	})(document.querySelector(%q))`, selector))
}

// input sends some input, and returns once the page has drawn the result.
func (p *Page) input(steps ...chromedp.Action[chromedp.Void]) {
	p.t.Helper()
	run(p, chromedp.Steps(steps...))
	p.Run("")
}

// Hover moves the mouse.
func (p *Page) Hover(at Point) { p.input(chromedp.MouseEvent(chromedp.MouseMoved, at.X, at.Y)) }

// Click clicks the left button.
func (p *Page) Click(at Point) { p.input(chromedp.MouseClickXY(at.X, at.Y)) }

// Follow clicks a link, and waits until the page that it leads to has loaded.
func (p *Page) Follow(link Point) {
	p.t.Helper()
	run(p, chromedp.WaitEvent(page.LoadEventFired, nil, chromedp.MouseClickXY(link.X, link.Y)))
}

// Drag presses the left button at one point and lets it go at another.
func (p *Page) Drag(from, to Point, held chromedp.Modifier) {
	left := []chromedp.MouseOption{chromedp.ButtonLeft, chromedp.ClickCount(1), chromedp.ButtonModifiers(held)}
	p.input(
		chromedp.MouseEvent(chromedp.MousePressed, from.X, from.Y, left...),
		chromedp.MouseEvent(chromedp.MouseMoved, to.X, to.Y, left...),
		chromedp.MouseEvent(chromedp.MouseReleased, to.X, to.Y, left...),
	)
}

// Wheel turns the wheel, towards the user if pixels is positive.
func (p *Page) Wheel(at Point, pixels float64, held chromedp.Modifier) {
	// Chromium needs both distances, and chromedp's own type for this event leaves out one that is zero.
	event := map[string]any{"type": chromedp.MouseWheel, "x": at.X, "y": at.Y, "deltaX": 0, "deltaY": pixels, "modifiers": int64(held)}
	p.input(call(cdp.Command[map[string]any, cdp.Empty]{Method: input.CommandDispatchMouseEvent}, event))
}

// Press presses a key, such as "f" or "ArrowLeft".
func (p *Page) Press(key string) { p.PressWith(Plain, key) }

// PressWith presses a key while another is held down.
func (p *Page) PressWith(held chromedp.Modifier, key string) {
	p.input(
		call(input.DispatchKeyEvent, input.DispatchKeyEventParams{Type: "keyDown", Key: key, Modifiers: int64(held)}),
		call(input.DispatchKeyEvent, input.DispatchKeyEventParams{Type: "keyUp", Key: key, Modifiers: int64(held)}),
	)
}

// Type enters text in the element that has the focus.
func (p *Page) Type(text string) { p.input(call(input.InsertText, input.InsertTextParams{Text: text})) }

func call[P any](command cdp.Command[P, cdp.Empty], params P) chromedp.Action[chromedp.Void] {
	return chromedp.Func(func(ctx context.Context, tab *chromedp.Target) error {
		_, err := cdp.Call(ctx, tab, command, params)
		return err
	})
}
