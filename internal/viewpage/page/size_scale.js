// The chart's vertical scale.

// A SizeScale runs from floor up to ceiling, with a tick at each step.
class SizeScale {
  constructor(floor, ceiling, step) {
    Object.assign(this, { floor, ceiling, step, span: ceiling - floor });
  }

  // ticks returns round places with their names. Above a floor that is not 0 the names count
  // from the floor, because the whole sizes would differ only in digits that are not shown.
  ticks() {
    const name = bytes => formatSize(bytes).replace(/(\.\d)0/, '$1'), ticks = [[this.floor, this.floor ? name(this.floor) : '0']];
    for (let above = this.step; above <= this.span; above += this.step) ticks.push([this.floor + above, `${this.floor ? '+' : ''}${name(above)}`]);
    return ticks;
  }
}

// scaleFromZero has room for all that is reserved from one moment to another, and for the limit and a failed request that would end at `wanted`.
function scaleFromZero(history, first, last, wanted, ticks) {
  const most = Math.max(history.reserved.most(first, last), history.lingering.most(first, last), 1024);
  const ceiling = 1.04 * Math.max(most, ...[history.limit, wanted].filter(bytes => bytes < 2 * most)); // one far above would flatten the rest
  return new SizeScale(0, ceiling, sizeStep(ceiling, ticks));
}

// fittedScale runs from a little under the least that is live from one moment to another to a little over the most.
function fittedScale(history, first, last, ticks) {
  const least = history.allocated.least(first, last), most = history.lingering.most(first, last);
  const margin = Math.max((most - least) / 8, 512), step = sizeStep(most - least + 2 * margin, ticks);
  const unit = Math.max(step / 4, 1), floor = Math.max(Math.floor((least - margin) / unit) * unit, 0);
  return new SizeScale(floor, most + margin, step);
}

// sizeStep returns a round number of bytes, of which at most count make up top.
function sizeStep(top, count) {
  const rough = Math.max(top / count, 1), unit = 1024 ** Math.floor(Math.log2(rough) / 10);
  return unit * [1, 2, 5, 10, 20, 50, 100, 256, 512, 1024].find(n => n * unit >= rough);
}
