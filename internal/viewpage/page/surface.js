// What the two canvases share: size, colours, text and dragging.

const THEME_COLOURS = ['card', 'inset', 'line', 'grid', 'text', 'soft', 'faint', 'accent', 'accent-wash', 'bad', 'free', 'edge', 'reserved', 'pending', 'dim', 'ink'];

function readTheme() {
  const style = getComputedStyle(document.documentElement), value = name => style.getPropertyValue(`--${name}`).trim();
  const theme = Object.fromEntries(THEME_COLOURS.map(name => [name, value(name)]));
  return { ...theme, font: `11px ${value('sans')}`, bold: `600 11px ${value('sans')}` };
}

// A Surface is a canvas that fills a box, at the screen's resolution. It is drawn on in CSS pixels.
class Surface {
  constructor(canvas, box) {
    Object.assign(this, { canvas, box, pen: canvas.getContext('2d', { alpha: false }), width: 0, height: 0, ratio: 1 });
  }

  // refreshHover does nothing until listen has been called.
  refreshHover() {}

  // begin fits the canvas to its box and clears it.
  begin(theme) {
    const { canvas, pen, box: { clientWidth: width, clientHeight: height } } = this, ratio = devicePixelRatio;
    if (width !== this.width || height !== this.height || ratio !== this.ratio) {
      Object.assign(this, { width, height, ratio });
      canvas.width = Math.floor(width * ratio);
      canvas.height = Math.floor(height * ratio);
      canvas.style.width = `${canvas.width / ratio}px`;
      canvas.style.height = `${canvas.height / ratio}px`;
    }
    if (theme !== this.theme) this.stripes = null;
    this.theme = theme;
    pen.setTransform(ratio, 0, 0, ratio, 0, 0);
    pen.textBaseline = 'middle';
    this.rect(theme.card, 0, 0, width, height);
  }

  snap(x) {
    return Math.round(x * this.ratio) / this.ratio;
  }

  rect(fill, x, y, width, height) {
    this.pen.fillStyle = fill;
    this.pen.fillRect(this.snap(x), this.snap(y), this.snap(x + width) - this.snap(x), this.snap(y + height) - this.snap(y));
  }

  // outline draws a line just inside a rectangle.
  outline(fill, x, y, width, height, line) {
    this.rect(fill, x, y, width, line);
    this.rect(fill, x, y + height - line, width, line);
    this.rect(fill, x, y, line, height);
    this.rect(fill, x + width - line, y, line, height);
  }

  pill(fill, x, y, width, height) {
    const { pen } = this;
    pen.fillStyle = fill;
    pen.beginPath();
    pen.roundRect(x, y, width, height, 4);
    pen.fill();
  }

  // hatch returns the stripes that mark pending frees.
  hatch() {
    if (!this.stripes) {
      const tile = having(element('canvas'), { width: 6, height: 6 }), pen = tile.getContext('2d');
      pen.fillStyle = this.theme.pending;
      for (let i = 0; i < 12; i++) pen.fillRect((i >> 1) % 6, (11 - (i >> 1) + (i & 1)) % 6, 1, 1);
      this.stripes = this.pen.createPattern(tile, 'repeat');
    }
    return this.stripes;
  }

  measure(text, bold) {
    const font = bold ? this.theme.bold : this.theme.font;
    if (this.font !== font || this.pen.font !== this.fontAsSet) this.pen.font = this.font = font, this.fontAsSet = this.pen.font;
    return this.pen.measureText(text).width;
  }

  // text draws as much of a text as there is room for, or none if whole is set. It returns the width that it took.
  text(text, fill, x, y, { room = Infinity, align = 0, bold = false, whole = false } = {}) {
    text = text.slice(0, 300);
    let width = this.measure(text, bold);
    if (width > room) {
      const keep = Math.floor(text.length * room / width) - 3;
      if (whole || keep < 4) return 0;
      width = this.measure(text = `${text.slice(0, keep)}…`, bold);
    }
    this.pen.fillStyle = fill;
    this.pen.fillText(text, x - align * width, y);
    return width;
  }

  clipped(x, y, width, height, draw) {
    const { pen } = this;
    pen.save();
    pen.beginPath();
    pen.rect(x, y, width, height);
    pen.clip();
    draw();
    pen.restore();
  }

  // listen calls press(point, event) when the main button goes down. That returns the drag's move and
  // release functions, which are given the point. At other times hover is told where the pointer is, or null.
  listen({ press, hover, wheel, doubleClick }) {
    const { canvas } = this;
    const point = event => {
      const { left, top } = canvas.getBoundingClientRect();
      return { x: event.clientX - left, y: event.clientY - top };
    };
    let drag = null, resting = null; // the last event of a pointer that lies on the canvas
    const leave = () => {
      resting = null;
      hover(null);
    };
    // A key or a scroll changes what lies under a pointer that has not moved.
    this.refreshHover = () => {
      if (!resting) return;
      if (document.elementFromPoint(resting.clientX, resting.clientY) === canvas) hover(point(resting), resting);
      else leave();
    };
    canvas.onpointerdown = event => {
      if (event.button !== 0) return;
      canvas.setPointerCapture(event.pointerId);
      leave();
      drag = press(point(event), event);
    };
    canvas.onpointermove = event => {
      if (drag) return drag.move(point(event));
      resting = event;
      hover(point(event), event);
    };
    canvas.onpointerup = event => {
      drag?.release?.(point(event));
      drag = null;
    };
    canvas.onpointercancel = () => drag = null;
    canvas.onpointerleave = leave;
    canvas.ondblclick = event => doubleClick(point(event));
    canvas.addEventListener('wheel', event => {
      const unit = [1, 30, 300][event.deltaMode], [dx, dy] = [event.deltaX * unit, event.deltaY * unit];
      const sideways = event.shiftKey || Math.abs(dx) > Math.abs(dy);
      // The plain wheel is for scrolling wherever there is something to scroll.
      if (!sideways && !event.ctrlKey && !event.metaKey && (this.scrolls || pageScrolls())) return;
      event.preventDefault();
      // A pinch comes as small turns of the wheel with Ctrl held.
      const factor = Math.exp(-clamp(dy * (event.ctrlKey ? 5 : 1), -200, 200) / 300);
      wheel(point(event), sideways ? { pan: dx || dy } : { factor });
    }, { passive: false });
  }
}

// A Viewport is the part, from start to end, that is shown of a range.
class Viewport {
  constructor(low, high, narrowest) {
    Object.assign(this, { low, high, narrowest, start: low, end: high });
  }

  get span() {
    return this.end - this.start;
  }

  get zoomed() {
    return this.start > this.low || this.end < this.high;
  }

  get magnification() {
    return (this.high - this.low) / this.span;
  }

  show(start, span) {
    span = Math.max(span, this.narrowest);
    // The whole range is set exactly, because a rounding error would count as a zoom.
    const whole = span >= (this.high - this.low) * (1 - 1e-9);
    this.start = whole ? this.low : clamp(start, this.low, this.high - span);
    this.end = whole ? this.high : this.start + span;
  }

  fit() {
    this.show(this.low, Infinity);
  }

  // zoom keeps what is at a share of the way across where it is.
  zoom(factor, share) {
    const span = Math.max(this.span / factor, this.narrowest);
    this.show(this.start + share * (this.span - span), span);
  }

  pan(share) {
    this.show(this.start + share * this.span, this.span);
  }

  centre(at, span = this.span) {
    span = Math.max(span, this.narrowest);
    this.show(at - span / 2, span);
  }
}
