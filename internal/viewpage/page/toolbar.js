// The buttons, the keys, and the figures beside them.

function listenToControls(app) {
  const { chart, map } = app, search = byId('search'), help = byId('help');
  const go = m => {
    app.setMoment(m, true);
    app.showResult('time', 'space');
  };
  const step = by => go(app.moment + by);
  const stride = () => Math.max(Math.round((chart.axis.momentAt(chart.axis.end) - chart.axis.momentAt(chart.axis.start)) / 100), 2);
  const changeMap = change => {
    change(map.view);
    app.showResult('space');
    app.redraw('map');
  };
  const changeChart = change => {
    change(chart.axis);
    app.showResult('time');
    app.redraw('chart');
  };
  const zoomMap = factor => changeMap(view => {
    const share = ((map.selectedPlace()?.left ?? NaN) - view.start) / view.span;
    view.zoom(factor, share >= 0 && share <= 1 ? share : 0.5);
  });
  const zoomChart = factor => changeChart(axis => {
    const share = (axis.middle(app.moment) - axis.start) / axis.span;
    axis.zoom(factor, share >= 0 && share <= 1 ? share : 0.5);
  });
  const pan = (event, share) => (event.shiftKey ? changeMap : changeChart)(view => view.pan(share));
  const actions = {
    'to-failure': () => app.goToFailure(),
    'to-peak': () => go(app.history.peak),
    'to-end': () => go(app.history.now),
    'by-event': () => app.setAxis(false),
    'by-time': () => app.setAxis(true),
    'from-zero': () => changeChart(() => chart.fitted = !chart.isFitted),
    'chart-in': () => zoomChart(2),
    'chart-out': () => zoomChart(1 / 2),
    'chart-fit': () => zoomChart(0),
    'map-in': () => zoomMap(3),
    'map-out': () => zoomMap(1 / 3),
    'map-fit': () => zoomMap(0),
    'step-back': () => step(-1),
    'step-on': () => step(1),
    'event': () => app.selectEvent(),
    'next-match': () => app.stepMatch(1),
    'previous-match': () => app.stepMatch(-1),
    'reset': () => app.reset(),
    'theme': () => app.setTheme(isDark() ? 'light' : 'dark'),
    'help-button': () => help.showModal(),
    'help-close': () => help.close(),
  };
  for (const [id, action] of Object.entries(actions)) byId(id).onclick = action;

  const keys = {
    ArrowLeft: event => step(event.shiftKey ? -stride() : -1),
    ArrowRight: event => step(event.shiftKey ? stride() : 1),
    Home: () => go(0),
    End: actions['to-end'], f: actions['to-failure'], p: actions['to-peak'], '?': actions['help-button'],
    '+': actions['chart-in'], '=': actions['chart-in'], '-': actions['chart-out'],
    w: event => event.shiftKey ? zoomMap(3) : zoomChart(2),
    s: event => event.shiftKey ? zoomMap(1 / 3) : zoomChart(1 / 2),
    a: event => pan(event, -1 / 4),
    d: event => pan(event, 1 / 4),
    y: actions['from-zero'], r: actions.reset,
    0: () => [zoomMap(0), zoomChart(0)],
    '[': () => app.stepBlock(-1),
    ']': () => app.stepBlock(1),
    '/': () => search.select(),
    Escape: () => app.matches ? app.clearSearch() : app.deselect(),
  };
  document.onkeydown = event => {
    if (event.ctrlKey || event.metaKey || event.altKey || help.open || event.target === byId('device')) return;
    if (event.target === search) {
      if (event.key === 'Enter') app.stepMatch(event.shiftKey ? -1 : 1);
      if (event.key === 'Escape') app.clearSearch(), search.blur();
      return;
    }
    const action = keys[event.key.length === 1 ? event.key.toLowerCase() : event.key];
    if (!action) return;
    event.preventDefault();
    action(event);
  };
  search.oninput = () => {
    if (!search.value) return app.clearSearch();
    app.showResult('holders');
    app.redraw('search');
  };
  byId('device').onchange = event => app.openDevice(event.target.selectedIndex);
}

// showDevice fills in what changes only with the device.
function showDevice({ recording, history }) {
  const source = { pytorch: 'PyTorch', rmm: 'RMM', 'pytorch-profiler': 'PyTorch profiler', 'pytorch-timeline': 'PyTorch profiler' }[recording.source] ?? recording.source, many = recording.devices.length > 1;
  const about = [source, !many && `device ${history.ordinal}`, history.name, formatCount(history.events.length, 'event'), recording.settings];
  byId('about').textContent = about.filter(Boolean).join(' · ');
  const still = history.events.action.every(action => recording.texts[action] === 'snapshot');
  byId('main').classList.toggle('still', still);
  byId('time').querySelector('h2').textContent = still ? 'Memory' : 'Memory over time';
  byId('space').querySelector('h2').textContent = history.spans.length ? 'Segments' : 'Blocks';
  byId('to-failure').hidden = !history.failures.length;
  byId('axes').hidden = !history.timed;
}

const keyItem = (mark, ...text) => element('span', mark, text);

// showMoment fills in the figures of the moment.
function showMoment(app) {
  const { history, moment: m } = app, { failures, communicators } = history;
  const live = history.allocated.values[m], pending = history.active.values[m] - live;
  const total = (kind, bytes, name) => keyItem(swatch('', kind), element('b', formatSize(bytes)), name);
  fill(byId('totals'), total('.live', live, 'live'), history.hasReserved && total('.reserved', history.reserved.values[m], 'reserved'),
    pending > 0 && total('.pending', pending, 'pending'));
  byId('moment').textContent = history.momentName(m);
  having(byId('event'), { textContent: history.describe(m), disabled: !app.eventSubject() });

  const failure = failures.indexOf(m - 1);
  byId('to-failure').textContent = failures.length < 2 ? 'Failure' : failure < 0 ? `${failures.length} failures` : `Failure ${failure + 1} of ${failures.length}`;
  setPressed(byId('to-failure'), failure >= 0);
  setPressed(byId('to-peak'), m === history.peak);
  setPressed(byId('to-end'), m === history.now);
  setPressed(byId('by-event'), !app.chart.axis.byTime);
  setPressed(byId('by-time'), app.chart.axis.byTime);

  const listed = communicators.slice(0, HOLDER_COLOURS.length);
  fill(byId('map-keys'), keyItem(swatch('', '.live'), 'live'), keyItem(swatch('', '.pending'), 'pending free'),
    history.spans.length > 0 && keyItem(swatch('', '.free'), 'free'),
    history.blame.size > 0 && keyItem(swatch('', '.blamed'), 'named in the answer'),
    listed.length > 0 && element('span.faint', `Registered${asOfSnapshot(app)}:`),
    listed.map(name => keyItem(swatch(history.holderColours.get(name), '.holder'), name)),
    app.scene.mapped.some(segment => history.registrationIsLost(segment)) && keyItem(swatch('', '.holder.lost'), 'not known'),
    communicators.length > listed.length && element('span.faint', `and ${communicators.length - listed.length} more`),
    communicators.length > MOST_STRIPES && element('span.faint', `(at most ${MOST_STRIPES} stripes under a segment)`));
}

// showMatches says beside the search box how much matches at the moment.
function showMatches({ matches, selection, scene, moment }) {
  const { index, count } = matches?.found && selection ? matches.placeOf(selection, scene) : { index: -1 };
  const bytes = matches?.blockCount ? `${formatSize(matches.blockBytes.values[moment])} live in ${formatCount(matchingBlocks(matches, scene).length, 'block')}` :
    matches?.hasSegments ? describeSegments(matchingSegments(matches, scene)) : matches?.found ? formatCount(matches.ranges.length, 'annotation') : 'No match';
  byId('matches').textContent = !matches ? '' : index >= 0 ? `${formatNumber(index + 1)} of ${formatNumber(count)} · ${bytes}` : bytes;
  byId('next-match').hidden = byId('previous-match').hidden = !matches?.found;
}

// showZoom says how far the chart and the map are zoomed.
function showZoom({ chart, map }) {
  for (const [id, view] of [['chart-zoom', chart.axis], ['map-zoom', map.view]]) {
    const times = view.magnification, text = `zoomed ×${times < 10 ? times.toFixed(1) : formatNumber(Math.round(times))}`;
    if (byId(id).textContent !== text) byId(id).textContent = text;
    byId(id).hidden = !view.zoomed;
  }
  setPressed(byId('from-zero'), !chart.isFitted);
}
