package browser

import "maps"

// Point is a place in the window.
type Point struct{ X, Y float64 }

// Modifier is a key that is held down.
type Modifier int

// The modifiers.
const (
	Plain Modifier = 0
	Ctrl  Modifier = 2
	Shift Modifier = 8
)

// Find scrolls to the first element that matches a selector, and returns its middle.
func (p *Page) Find(selector string) Point {
	p.t.Helper()
	return Eval[Point](p, `(e => {
		const middle = () => (r => ({x: r.x + r.width / 2, y: r.y + r.height / 2}))(e.getBoundingClientRect());
		// What is fixed to an edge of the window may cover the element there.
		for (const block of ['nearest', 'center']) {
			if (!e.contains(document.elementFromPoint(middle().x, middle().y))) e.scrollIntoView({block});
		}
		return middle();
	})(`+query(selector)+")")
}

func (p *Page) mouse(kind string, at Point, held Modifier, more params) {
	args := params{"type": kind, "x": at.X, "y": at.Y, "modifiers": held}
	maps.Copy(args, more)
	p.call("Input.dispatchMouseEvent", args, nil)
}

// Hover moves the mouse. Like all input, it returns once the page has drawn the result.
func (p *Page) Hover(at Point) {
	p.mouse("mouseMoved", at, Plain, nil)
	p.Run("")
}

// Click clicks the left button.
func (p *Page) Click(at Point) { p.Drag(at, at, Plain) }

// Drag presses the left button at one point and lets it go at another.
func (p *Page) Drag(from, to Point, held Modifier) {
	left := params{"button": "left", "clickCount": 1}
	p.mouse("mousePressed", from, held, left)
	if to != from {
		p.mouse("mouseMoved", to, held, left)
	}
	p.mouse("mouseReleased", to, held, left)
	p.Run("")
}

// Wheel turns the wheel, towards the user if pixels is positive.
func (p *Page) Wheel(at Point, pixels float64, held Modifier) {
	p.mouse("mouseWheel", at, held, params{"deltaX": 0, "deltaY": pixels})
	p.Run("")
}

// Press presses a key, such as "f" or "ArrowLeft".
func (p *Page) Press(key string) { p.PressWith(Plain, key) }

// PressWith presses a key while a modifier is held down.
func (p *Page) PressWith(held Modifier, key string) {
	for _, kind := range []string{"keyDown", "keyUp"} {
		p.call("Input.dispatchKeyEvent", params{"type": kind, "key": key, "modifiers": held}, nil)
	}
	p.Run("")
}

// Type enters text in the element that has the focus.
func (p *Page) Type(text string) {
	p.call("Input.insertText", params{"text": text}, nil)
	p.Run("")
}
