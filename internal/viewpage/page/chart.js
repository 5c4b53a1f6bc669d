// Memory over time. Each column of pixels shows the fullest moment that falls in it, so no spike is lost.

const LANE = 15, SHOWN_LANES = 3, STRIP = 14;

class Chart extends Surface {
  constructor(app) {
    super(byId('chart'), byId('chart-box'));
    this.app = app;
    this.backdrop = element('canvas'); // all that does not depend on the moment or the pointer
    this.hoverX = this.brush = null;
    this.drawnRanges = [];
    this.fitted = null; // whether the scale fits the live memory in view; null leaves that to the zoom
  }

  open(history, byTime) {
    this.history = history;
    this.axis = new Axis(history, byTime && history.timed);
    this.lanes = history.ranges.length ? Math.min(history.ranges.depth.at(-1) + 1, SHOWN_LANES) : 0;
    byId('panels').style.setProperty('--lanes', `${this.lanes * LANE}px`); // so that they take no room from the plot
  }

  x(at) {
    return this.left + (at - this.axis.start) / this.axis.span * this.plotWidth;
  }

  y(bytes) {
    return this.bottom - (bytes - this.scale.floor) / this.scale.span * (this.bottom - this.top);
  }

  share(x) {
    return clamp((x - this.left) / this.plotWidth, 0, 1);
  }

  // momentUnder returns the moment that the column at x shows.
  momentUnder(x) {
    return this.columns.moment[clamp(Math.floor((x - this.left) * this.ratio), 0, this.columns.count - 1)];
  }

  // rangeUnder returns the annotation that is drawn at a point, or -1.
  rangeUnder({ x, y }) {
    return this.drawnRanges.find(each => each.x <= x && x < each.end && Math.floor(y / LANE) === each.depth)?.range ?? -1;
  }

  draw() {
    const { app, axis, pen, canvas, backdrop } = this;
    this.begin(app.theme);
    if (this.width < 120 || this.height < 80) return;
    const key = [axis, axis.start, axis.end, canvas.width, canvas.height, app.theme, app.matches, this.fitted];
    if (this.key?.every((part, i) => part === key[i])) {
      pen.drawImage(backdrop, 0, 0, canvas.width / this.ratio, canvas.height / this.ratio);
    } else {
      this.key = key;
      this.drawBackdrop();
      having(backdrop, { width: canvas.width, height: canvas.height }).getContext('2d').drawImage(canvas, 0, 0);
    }
    this.clipped(this.left, 0, this.plotWidth, this.bottom + 6, () => this.drawSelection());
    this.drawCursor();
  }

  drawBackdrop() {
    const { history, axis, lanes } = this;
    Object.assign(this, { left: 70, plotWidth: this.width - 70 - 14, top: 18 + lanes * LANE, bottom: this.height - STRIP - 26 });
    const first = axis.momentAt(axis.start), last = axis.momentAt(axis.end), ticks = Math.max((this.bottom - this.top) / 26, 2);
    const failure = history.failures.findLast(event => event >= first - 1 && event < last);
    const wanted = failure === undefined ? 0 : this.request(failure)[1];
    const whole = scaleFromZero(history, first, last, wanted, ticks), fitted = fittedScale(history, first, last, ticks);
    // A zoom fits the scale only if that shows much more. Segments that match are measured from 0.
    const { matches } = this.app, gains = axis.zoomed && fitted.span < whole.span / 2 && (!matches?.hasSegments || matches.blockCount > 0);
    this.scale = this.fitted ?? gains ? fitted : whole;
    this.isFitted = this.scale === fitted;
    this.columns = this.sample();
    this.drawScales();
    this.clipped(this.left, this.top - 1, this.plotWidth, this.bottom - this.top + 1, () => this.drawAreas());
    this.clipped(this.left, 0, this.plotWidth, this.bottom, () => this.drawRanges());
    this.drawMarks();
    this.drawOffScale(first, last);
    this.drawStrip();
  }

  // sample returns, for each column, its moments, the fullest of them, and that one's bytes by colour, summed upwards.
  sample() {
    const { history, axis } = this, count = Math.round(this.plotWidth * this.ratio), colours = SITE_COLOURS.length;
    const [first, last, moment] = [0, 0, 0].map(() => new Int32Array(count));
    const stacked = new Float64Array(count * colours), split = new Float64Array(colours);
    for (let c = 0; c < count; c++) {
      const from = axis.start + c / count * axis.span, to = axis.start + (c + 1) / count * axis.span;
      // A column has the moments that begin in it, or else the one that goes on through it.
      const before = axis.momentAt(from);
      last[c] = axis.momentAt(to);
      first[c] = c === 0 ? before : Math.min(before + 1, last[c]);
      moment[c] = history.allocated.extreme(first[c], last[c], 1);
      if (c === 0 || moment[c] !== moment[c - 1]) history.splitAt(moment[c], split);
      for (let k = 0, sum = 0; k < colours; k++) stacked[c * colours + k] = sum += split[k];
    }
    return { count, first, last, moment, stacked };
  }

  // band fills each column from low(c) up to high(c) bytes, and at least `least` device pixels of it.
  band(fill, low, high, least = 0) {
    const { pen, ratio } = this, left = Math.round(this.left * ratio), { count } = this.columns;
    const pixel = bytes => Math.round(clamp(this.y(bytes), 0, this.height) * ratio);
    pen.save();
    pen.resetTransform();
    pen.fillStyle = fill;
    for (let c = 0, start = 0, runTop = 0, runBottom = 0; c <= count; c++) {
      let top = 0, bottom = 0;
      if (c < count) {
        bottom = pixel(low(c));
        top = Math.min(pixel(high(c)), bottom - least);
      }
      if (top === runTop && bottom === runBottom) continue;
      if (runBottom > runTop) pen.fillRect(left + start, runTop, c - start, runBottom - runTop);
      start = c, runTop = top, runBottom = bottom;
    }
    pen.restore();
  }

  // line draws steps through a value for each column.
  line(fill, values, thickness) {
    const before = c => values[Math.max(c - 1, 0)], half = thickness / 2 * this.scale.span / (this.bottom - this.top);
    this.band(fill, c => Math.min(values[c], before(c)) - half, c => Math.max(values[c], before(c)) + half, 1);
  }

  drawAreas() {
    const { history, theme, pen, app: { matches } } = this, { first, last, moment, stacked } = this.columns, colours = SITE_COLOURS.length;
    const most = series => Float64Array.from(moment, (_, c) => series.most(first[c], last[c]));
    const zero = () => 0, live = c => history.allocated.values[moment[c]];
    const reserved = most(history.reserved), active = most(history.lingering);
    pen.globalAlpha = 0.65;
    this.band(theme.free, zero, c => reserved[c]);
    pen.globalAlpha = 1;
    this.band(this.hatch(), live, c => active[c]);
    if (matches) {
      const found = most(matches.series);
      this.band(theme.dim, zero, live);
      pen.globalAlpha = matches.blockCount ? 1 : 0.45;
      const colour = history.siteColour[matches.site], fill = colour < OTHER_SITES ? SITE_COLOURS[colour] : theme.accent;
      const twoPixels = 2 * this.scale.span / (this.bottom - this.top), height = c => found[c] && Math.max(found[c], twoPixels);
      // Where the foot of the scale is cut off, the matches are the top of the live memory, so that they stay in view.
      if (this.scale.floor > 0 && matches.blockCount) this.band(fill, c => live(c) - height(c), live);
      else this.band(fill, zero, height);
    } else {
      SITE_COLOURS.forEach((fill, k) => this.band(fill, c => k ? stacked[c * colours + k - 1] : 0, c => stacked[c * colours + k]));
      // What comes and goes within a column is paler.
      pen.globalAlpha = 0.25;
      this.band(theme.card, c => history.allocated.least(first[c], last[c]), live);
    }
    pen.globalAlpha = 1;
    if (history.hasReserved) this.line(theme.reserved, reserved, 1.5);
  }

  drawScales() {
    const { theme, left, plotWidth, bottom, scale } = this;
    for (const [bytes, name] of scale.ticks()) {
      const base = bytes === scale.floor, cut = base && bytes > 0;
      this.rect(base ? theme.edge : theme.line, left, this.y(bytes), plotWidth, 1);
      this.text(name, cut ? theme.accent : theme.faint, left - 5, this.y(bytes), { align: 1, bold: cut });
    }
    for (const [at, name] of this.axis.ticks(plotWidth / 85)) {
      const x = this.x(at), half = this.measure(name) / 2;
      if (x < left || x > left + plotWidth) continue;
      this.rect(theme.edge, x, bottom, 1, 4);
      this.text(name, theme.faint, Math.min(x, this.width - half - 2), bottom + 12, { align: 0.5 });
    }
  }

  // drawRanges draws the annotations, and skips those that fall on a pixel that has one.
  drawRanges() {
    const { axis, theme, history, app: { matches } } = this, { ranges } = history, right = this.left + this.plotWidth;
    this.drawnRanges = [];
    for (let depth = 0; depth < this.lanes; depth++) {
      const after = (low, x) => firstWhere(low, ranges.length, i => ranges.depth[i] > depth || ranges.depth[i] === depth && this.x(axis.at(ranges.until[i])) > x);
      for (let i = after(0, this.left); ranges.depth[i] === depth;) {
        const x = Math.max(this.x(axis.at(ranges.from[i])), this.left), end = clamp(this.x(axis.at(ranges.until[i])), x + 2, right + 2);
        if (x >= right) break;
        const found = matches?.hasRange(i);
        this.rect(found ? theme.accent : theme['accent-wash'], x, depth * LANE, end - x - 1, LANE - 2);
        if (end - x > 30) this.text(history.rangeName(i), found ? theme.card : theme.accent, x + 4, depth * LANE + 7, { room: end - x - 8 });
        this.drawnRanges.push({ range: i, depth, x, end });
        i = after(i + 1, end);
      }
    }
    if (!matches?.ranges.length) return;
    // The matches are shaded in the plot too, since some lie deeper than the lanes.
    const { first, last } = this.columns;
    this.pen.globalAlpha = 0.12;
    this.band(theme.accent, () => this.scale.floor, c => matches.inRanges.most(first[c], last[c]) ? this.scale.ceiling : this.scale.floor);
    this.pen.globalAlpha = 1;
  }

  // drawOffScale names what lies outside the plot: lines above a fitted scale, and annotations below the last lane.
  drawOffScale(first, last) {
    const { history, theme, scale } = this, reserved = history.reserved.most(first, last), { ranges } = history;
    const deeper = ranges.length - firstWhere(0, ranges.length, i => ranges.depth[i] >= SHOWN_LANES);
    if (deeper) this.text(`+${formatNumber(deeper)} deeper`, theme.faint, this.left - 4, (SHOWN_LANES - 1) * LANE + 7, { align: 1, room: this.left - 4 });
    this.offScale = !this.isFitted ? '' : [
      reserved > scale.ceiling && `${formatSize(reserved)} reserved`,
      history.limit > scale.ceiling && `limit ${formatLimit(history)}`,
    ].filter(Boolean).join(', ');
    if (this.offScale) this.text(`↑ ${this.offScale}`, theme.soft, this.left + 4, this.top + 6);
  }

  // request returns the bytes from which and up to which a failed request would have taken the total.
  request(event) {
    const { history } = this, base = Math.max(history.reserved.values[event], history.lingering.values[event]);
    return [base, base + history.other(event).size];
  }

  // drawMarks draws the limit, the peak and the failures.
  drawMarks() {
    const { history, theme, axis, left, top, bottom } = this, right = left + this.plotWidth, { failures } = history;
    if (history.limit > this.scale.floor && history.limit <= this.scale.ceiling) {
      const y = this.y(history.limit);
      for (let x = left; x < right; x += 8) this.rect(theme.bad, x, y, Math.min(4, right - x), 1);
      const above = Math.max(this.y(Math.max(history.limit, history.limitBelow)), top);
      this.pen.globalAlpha = 0.06;
      this.rect(theme.bad, left, above, this.plotWidth, y - above);
      this.pen.globalAlpha = 1;
      this.text(`limit ${formatLimit(history)}`, theme.bad, left + 4, y - 7);
    }
    const taken = [];
    const flag = (x, name, fill) => {
      const width = this.measure(name, true) + 12, start = clamp(x - width / 2, left, right - width);
      if (taken.some(([from, to]) => start < to && from < start + width)) return;
      taken.push([start - 4, start + width + 4]);
      this.pill(fill, start, top - 17, width, 16);
      this.text(name, theme.card, start + 6, top - 8.5, { bold: true });
    };
    const place = i => this.x(axis.middle(failures[i] + 1));
    for (let i = firstWhere(0, failures.length, j => place(j) >= left); i < failures.length && place(i) <= right;) {
      const x = place(i);
      const [low, high] = this.request(failures[i]).map(bytes => clamp(this.y(bytes), top, bottom));
      this.pen.globalAlpha = 0.25;
      this.rect(theme.bad, x - 7, high, 14, low - high);
      this.pen.globalAlpha = 1;
      this.outline(theme.bad, x - 7, high, 14, low - high, 1);
      this.rect(theme.bad, x - 0.75, top - 2, 1.5, bottom - top + 2);
      flag(x, `${formatSize(history.other(failures[i]).size)} failed`, theme.bad);
      i = firstWhere(i + 1, failures.length, j => place(j) > x + 2);
    }
    const x = this.x(axis.middle(history.peak)), bytes = history.allocated.values[history.peak];
    if (x < left || x > right || !bytes) return;
    for (let y = top - 1; y < this.y(bytes); y += 4) this.rect(theme.soft, x - 0.5, y, 1, 2);
    this.pill(theme.soft, x - 3, this.y(bytes) - 3, 6, 6);
    flag(x, `peak ${formatSize(bytes)}`, theme.soft);
  }

  // drawStrip draws the whole trace, small, with the part that is in view.
  drawStrip() {
    const { history, axis, theme, left, plotWidth } = this, top = this.height - STRIP - 5, whole = axis.high - axis.low;
    const most = history.allocated.values[history.peak] || 1, place = at => left + (at - axis.low) / whole * plotWidth;
    const start = place(axis.start), width = Math.max(place(axis.end) - start, 3);
    this.rect(theme.inset, left, top, plotWidth, STRIP);
    if (axis.zoomed) this.rect(theme['accent-wash'], start, top, width, STRIP);
    for (let x = 0; x < plotWidth; x++) {
      const bytes = history.allocated.most(axis.momentAt(axis.low + x / plotWidth * whole), axis.momentAt(axis.low + (x + 1) / plotWidth * whole));
      const height = bytes / most * (STRIP - 2);
      this.rect(theme.dim, left + x, top + STRIP - height, 1, height);
    }
    if (axis.zoomed) this.outline(theme.accent, start, top - 1, width, STRIP + 2, 1);
    this.text('all', theme.faint, left - 7, top + STRIP / 2, { align: 1 });
  }

  // drawSelection draws the life of the selected block, segment or annotation along the foot of the chart.
  drawSelection() {
    const { axis, theme, bottom } = this, life = this.app.selectedLife();
    if (!life) return;
    const place = m => clamp(this.x(axis.at(m)), -10, this.width + 10);
    const start = place(life.from), width = Math.max(place(life.until) - start, 3);
    this.pill(theme.card, start - 1, bottom - 3, width + 2, 7);
    this.pill(theme.text, start, bottom - 1.5, width, 4);
  }

  drawCursor() {
    const { theme, pen, top, bottom, brush, left } = this, m = this.app.moment, x = this.x(this.axis.middle(m));
    if (this.hoverX !== null) this.rect(theme.faint, this.hoverX, top, 1, bottom - top);
    if (brush) {
      pen.globalAlpha = 0.2;
      this.rect(theme.accent, Math.min(...brush), top, Math.abs(brush[1] - brush[0]), bottom - top);
      pen.globalAlpha = 1;
    }
    if (x < left || x > left + this.plotWidth) return;
    const fill = this.history.failureAt(m) >= 0 ? theme.bad : theme.text, y = this.y(this.history.allocated.values[m]);
    this.rect(fill, x - 0.75, top, 1.5, bottom - top);
    for (const [colour, radius] of [[fill, 4.5], [theme.card, 2.5]]) {
      pen.fillStyle = colour;
      pen.beginPath();
      pen.arc(x, y, radius, 0, 2 * Math.PI);
      pen.fill();
    }
  }
}
