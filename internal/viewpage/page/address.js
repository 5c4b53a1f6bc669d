// The view, kept after the # of the page's address, so that a reload or a copy of the address shows the same.

// Browsers refuse a page that changes its address too often: Safari allows 100 changes in 30 seconds.
// So a burst of changes is written at once, and after that one in each interval.
const ADDRESS_BURST = 40, ADDRESS_INTERVAL = 500;

class Address {
  constructor(app) {
    this.app = app;
    this.busyUntil = 0;
    this.timer = null;
  }

  // save writes the view into the address, now or soon.
  save() {
    const text = this.fields().toString().replaceAll('%2C', ',');
    if (text === location.hash.slice(1) || this.timer) return;
    const now = performance.now(), wait = this.busyUntil - now - ADDRESS_BURST * ADDRESS_INTERVAL;
    if (wait > 0) {
      this.timer = setTimeout(() => {
        this.timer = null;
        this.save();
      }, wait);
      return;
    }
    this.busyUntil = Math.max(this.busyUntil, now) + ADDRESS_INTERVAL;
    window.history.replaceState(null, '', location.href.split('#')[0] + (text && `#${text}`));
  }

  // fields returns what differs from the opening view.
  fields() {
    const { app } = this, { history, recording, chart, map, matches } = app, fields = new URLSearchParams();
    if (history.ordinal !== recording.devices[recording.first].ordinal) fields.set('device', history.ordinal);
    if (app.moment !== app.explainedMoment()) fields.set('at', app.moment);
    const selected = writeSelection(history, app.selection);
    if (selected !== writeSelection(history, app.openingSelection())) fields.set('select', selected);
    if (app.query) fields.set('search', app.query);
    if (matches?.site !== undefined) fields.set('site', recording.siteName(matches.site));
    if (chart.axis.byTime) fields.set('axis', 'time');
    if (chart.axis.zoomed) fields.set('chart', [chart.axis.start, chart.axis.span].map(x => Number(x.toFixed(3))));
    if (chart.fitted !== null) fields.set('scale', chart.fitted ? 'fitted' : 'zero');
    // The map's layout depends on the window, so its view is measured from the selection if there is one.
    if (map.view.zoomed || map.box.scrollTop > 0) {
      const origin = map.selectedPlace() ?? { left: 0, top: 0 };
      fields.set('map', [map.view.start - origin.left, map.view.span, map.box.scrollTop - origin.top].map(x => Number(x.toPrecision(12))));
    }
    if (app.folded) fields.set('answer', 'folded');
    if (app.chosenTheme) fields.set('theme', app.chosenTheme);
    return fields;
  }

  // restore shows the view that an address gives. It passes over what it cannot read, and what this page does not have.
  restore(address) {
    const { app } = this, { recording, chart, map } = app, fields = new URLSearchParams(new URL(address).hash.slice(1));
    const numbers = (name, count) => {
      const values = fields.get(name)?.split(',').map(parseFloat);
      return values?.length === count && values.every(Number.isFinite) ? values : null;
    };
    app.setTheme(['light', 'dark'].find(name => name === fields.get('theme')) ?? null);
    const device = recording.devices.findIndex(d => String(d.ordinal) === fields.get('device'));
    app.reset(device < 0 ? recording.first : device);
    if (fields.get('answer') === 'folded') app.foldAnswer(true);
    if (numbers('at', 1)) app.setMoment(Math.round(numbers('at', 1)[0]));
    if (fields.has('select')) app.select(readSelection(app, fields.get('select')));
    byId('search').value = fields.get('search') ?? '';
    const site = recording.sites.name.findIndex(name => recording.texts[name] === fields.get('site'));
    if (site >= 0) app.highlightSite(site);
    if (fields.get('axis') === 'time') app.setAxis(true);
    if (numbers('chart', 2)) chart.axis.show(...numbers('chart', 2));
    if (fields.has('scale')) chart.fitted = fields.get('scale') === 'fitted';

    // The panels decide how much room the map has.
    const mapView = numbers('map', 3), selected = fields.has('select');
    app.search();
    app.scene.moveTo(app.moment);
    showMoment(app);
    map.arrange();
    if (mapView) {
      const origin = map.selectedPlace() ?? { left: 0, top: 0 };
      map.view.show(origin.left + mapView[0], mapView[1]);
      map.box.scrollTop = origin.top + mapView[2];
    }
    if (mapView || selected && app.selectedRange()) app.showResult('space');
    else if (app.matches) app.showResult('holders');
    else if (selected || fields.has('at') || fields.has('chart')) app.showResult('time');
  }
}

// writeSelection names a selection by what the file says of it, and not by its row in the page's tables.
function writeSelection(history, selection) {
  if (!selection) return 'none';
  const { block, segment, range, event } = selection;
  if (block !== undefined) return `block,${history.address(history.blocks.position[block])},${history.blocks.from[block]}`;
  if (segment) return `segment,${history.address(segment.segment.position)},${segment.moment}`;
  if (range !== undefined) return `annotation,${history.ranges.from[range]},${history.rangeName(range)}`;
  return `event,${event + 1}`;
}

function readSelection({ history, scene }, text) {
  const [kind, first, second] = text.split(','), { blocks, ranges } = history;
  const position = /^0x[0-9a-f]+$/.test(first) ? history.position(BigInt(first)) : -1, m = Number(second);
  if (kind === 'block') {
    const block = blocks.from.findIndex((from, b) => from === m && blocks.position[b] === position);
    return block < 0 ? null : { block };
  }
  if (kind === 'segment' && Number.isInteger(m)) {
    const segment = scene.findSegments(m).find(each => each.position === position);
    return segment ? { segment: new SegmentLife(history, segment, m) } : null;
  }
  if (kind === 'annotation') {
    const range = ranges.from.findIndex((_, r) => writeSelection(history, { range: r }) === text);
    return range < 0 ? null : { range };
  }
  return kind === 'event' && history.other(first - 1) ? { event: first - 1 } : null;
}
