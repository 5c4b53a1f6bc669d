// The chart's horizontal axis, by event or by time. Moment m lasts from at(m) to at(m+1).

class Axis extends Viewport {
  constructor(history, byTime) {
    const last = history.micros(history.now), margin = last / 200;
    if (byTime) super(-margin, last + 2 * margin, 10);
    else super(0, history.now + 1, 8);
    Object.assign(this, { history, byTime, margin });
  }

  at(m) {
    const { history } = this;
    if (!this.byTime) return m;
    if (m === 0) return this.low;
    return history.micros(m) + Math.max(m - history.now + 1, 0) * this.margin;
  }

  middle(m) {
    return (this.at(m) + this.at(m + 1)) / 2;
  }

  momentAt(x) {
    const { now } = this.history;
    return clamp(this.byTime ? firstWhere(0, now + 1, m => this.at(m) > x) - 1 : Math.floor(x), 0, now);
  }

  // ticks returns at most about count round places in view, with their names.
  ticks(count) {
    const rough = Math.max(this.span / count, 1), power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find(n => n * power >= rough), ticks = [];
    for (let i = Math.max(Math.ceil(this.start / step), 0); i * step < this.end && ticks.length <= count; i++) {
      const x = i * step;
      ticks.push(this.byTime ? [x, x ? formatMicros(x, step) : '0'] : [x + 0.5, formatNumber(x)]);
    }
    return ticks;
  }
}
