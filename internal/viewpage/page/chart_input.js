// The pointer in the chart.

function listenToChart(app, chart) {
  const changed = () => app.redraw('chart');

  const scrub = ({ x }) => app.setMoment(chart.momentUnder(x));

  const brush = from => ({
    move({ x }) {
      chart.brush = [from.x, x].map(at => chart.left + chart.share(at) * chart.plotWidth);
      changed();
    },
    release({ x }) {
      const { axis } = chart, [a, b] = [chart.share(from.x), chart.share(x)];
      if (Math.abs(x - from.x) > 3) axis.show(axis.start + Math.min(a, b) * axis.span, Math.abs(a - b) * axis.span);
      chart.brush = null;
      changed();
    },
  });

  const dragScale = from => ({
    move({ x }) {
      chart.axis.pan((from.x - x) / chart.plotWidth);
      from = { x };
      changed();
    },
  });

  // In the strip, a drag moves the part in view, or chooses one if all of it is.
  const dragStrip = from => {
    const { axis } = chart, place = x => axis.low + chart.share(x) * (axis.high - axis.low), grip = place(from.x), { zoomed } = axis;
    if (grip < axis.start || grip > axis.end) axis.centre(grip);
    const { start } = axis;
    changed();
    return {
      move({ x }) {
        if (zoomed) axis.show(start + place(x) - grip, axis.span);
        else if (Math.abs(x - from.x) > 3) axis.show(Math.min(grip, place(x)), Math.abs(place(x) - grip));
        changed();
      },
    };
  };

  function tip(point, event) {
    const { history } = app, range = chart.rangeUnder(point);
    if (range >= 0) return showTip(event, element('b', history.rangeName(range)), `up to ${formatSize(history.allocated.values[history.rangePeak(range)])} live`);
    const m = chart.momentUnder(point.x), split = history.splitAt(m);
    let colour = 0;
    for (let sum = split[0]; colour < split.length && chart.y(sum) > point.y;) sum += split[++colour];
    const site = history.mainSites[colour], reserved = history.hasReserved ? `, ${formatSize(history.reserved.values[m])} reserved` : '';
    showTip(event,
      element('span.faint', [history.momentName(m), ...history.rangesAt(m)].join(' · ')),
      element('b', `${formatSize(history.allocated.values[m])} live${reserved}`),
      app.matches ? `${formatSize(app.matches.series.values[m])} in the matches` : colour < split.length &&
        [swatch(SITE_COLOURS[colour]), `${formatSize(split[colour])} · ${site === undefined ? 'other sites' : shortSite(history.recording.siteName(site))}`]);
  }

  chart.listen({
    press(point, event) {
      if (point.y > chart.height - STRIP - 7) return dragStrip(point);
      if (point.y > chart.bottom + 3) return dragScale(point);
      if (event.shiftKey) return brush(point);
      const range = chart.rangeUnder(point);
      if (range >= 0) return { move() {}, release: () => app.goTo({ range }) };
      scrub(point);
      return { move: scrub, release: () => app.showResult('time') };
    },
    hover(point, event) {
      const inside = point && point.y <= chart.bottom + 3 && point.x >= chart.left && point.x <= chart.left + chart.plotWidth;
      chart.hoverX = inside ? point.x : null;
      if (point) chart.canvas.style.cursor = inside ? 'crosshair' : 'ew-resize';
      if (inside) tip(point, event);
      else hideTip();
      changed();
    },
    wheel(point, { pan, factor }) {
      if (factor) chart.axis.zoom(factor, chart.share(point.x));
      else chart.axis.pan(pan / chart.plotWidth);
      changed();
    },
    doubleClick(point) {
      const range = chart.rangeUnder(point);
      if (range >= 0) app.goTo({ range }, true);
      else chart.axis.fit();
      changed();
    },
  });
}
