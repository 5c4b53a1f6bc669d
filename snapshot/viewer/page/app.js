// The page's state: the device, the moment, the selection and the matches. Changes are drawn once a frame.

class App {
  constructor(recording) {
    this.recording = recording;
    this.stale = new Set();
    this.histories = [];
    this.query = '';
    this.chart = new Chart(this);
    this.map = new SegmentMap(this);

    byId('title').textContent = recording.title || 'Memory snapshot';
    document.title = `${byId('title').textContent} · segalloc`;
    const options = recording.devices.map(d => element('option', `Device ${d.ordinal}${d.failures ? ' · out of memory' : ''}`));
    fill(byId('device'), options);
    having(byId('device'), { selectedIndex: recording.first, hidden: options.length < 2 });
    byId('status').hidden = true;
    byId('main').hidden = false;
    this.theme = readTheme();
    this.openDevice(recording.first);
    this.draw();

    listenToChart(this, this.chart);
    listenToMap(this, this.map);
    listenToControls(this);
    prefersDark.onchange = () => this.setTheme(prefersDark.matches);
    const resized = () => this.redraw('chart', 'map'), observer = new ResizeObserver(resized);
    observer.observe(this.chart.box);
    observer.observe(this.map.box);
    addEventListener('resize', resized);
  }

  openDevice(i) {
    const history = this.history = this.histories[i] ??= new DeviceHistory(this.recording, this.recording.devices[i]);
    this.scene = new Scene(history);
    this.selection = this.matches = null;
    this.query = '';
    this.chart.open(history, this.chart.axis?.byTime);
    this.map.open(history);
    showDevice(this);
    showAnswer(this);
    const failure = history.failures.at(-1);
    if (failure !== undefined) this.selection = { event: failure };
    this.setMoment(this.explainedMoment());
    this.redraw('search');
  }

  // explainedMoment returns the moment that the findings are about. A failure changes nothing, so it is shown as just made.
  explainedMoment() {
    const { history } = this, m = history.explanation?.moment ?? history.failures.at(-1) ?? history.now;
    return history.failureAt(m + 1) >= 0 ? m + 1 : m;
  }

  setMoment(m, follow) {
    const { axis } = this.chart;
    this.moment = m = clamp(m, 0, this.history.now);
    if (follow && (axis.middle(m) < axis.start || axis.middle(m) > axis.end)) axis.centre(axis.middle(m));
    this.map.hovered = null;
    this.redraw('chart', 'map', 'panels');
  }

  setAxis(byTime) {
    const old = this.chart.axis, first = old.momentAt(old.start), last = old.momentAt(old.end);
    this.chart.open(this.history, byTime);
    const { axis } = this.chart;
    if (old.zoomed) axis.show(axis.at(first), axis.at(last + 1) - axis.at(first));
    this.redraw('chart', 'panels');
  }

  setTheme(dark) {
    applyTheme(dark);
    this.theme = readTheme();
    this.redraw('chart', 'map');
  }

  // A selection is { block }, { span }, { event } or null.
  select(selection) {
    this.selection = selection;
    this.redraw('chart', 'map', 'panels');
  }

  // goTo selects a block or a span, goes to a moment at which it is there, and brings it into view.
  goTo(selection, zoom) {
    const [table, i] = 'block' in selection ? [this.history.blocks, selection.block] : [this.history.spans, selection.span];
    if (this.moment < table.from[i] || this.moment >= table.until[i]) this.setMoment(table.from[i], true);
    this.select(selection);
    this.scene.moveTo(this.moment);
    this.map.reveal(table.position[i], table.size[i], zoom);
  }

  // goToFailure goes to the last failure, or from one failure to the next.
  goToFailure() {
    const { failures } = this.history, at = failures.indexOf(this.moment - 1);
    if (!failures.length) return;
    const event = at < 0 ? failures.at(-1) : failures[(at + 1) % failures.length];
    this.setMoment(event + 1, true);
    this.select({ event });
  }

  // eventSubject returns what the event at the cursor is about, as a selection.
  eventSubject() {
    const { history, moment: m } = this;
    if (m === 0 || m === history.now) return null;
    return history.other(m - 1) ? { event: m - 1 } : history.subject[m] >= 0 ? { block: history.subject[m] } : null;
  }

  selectEvent() {
    const subject = this.eventSubject();
    if (subject && 'block' in subject && this.history.isLive(subject.block, this.moment)) this.goTo(subject);
    else this.select(subject);
  }

  stepBlock(by) {
    this.scene.moveTo(this.moment);
    const { live } = this.scene, at = live.indexOf(this.selection?.block);
    if (live.length) this.goTo({ block: live[at < 0 ? 0 : (at + by + live.length) % live.length] });
  }

  // search brings the matches up to date with the search box.
  search() {
    const query = visible(byId('search').value.trim());
    if (query === this.query) return;
    this.query = query;
    this.matches = query ? matchText(this.history, query) : null;
    this.redraw('chart', 'map', 'panels');
  }

  // highlightSite makes a site's blocks the matches. With null there are none.
  highlightSite(site) {
    byId('search').value = this.query = '';
    this.matches = site === null ? null : matchSite(this.history, site);
    this.redraw('chart', 'map', 'panels');
  }

  stepMatch(by) {
    this.search();
    if (this.matches?.count) this.goTo(this.matches.step(by, this.moment));
  }

  redraw(...parts) {
    if (!this.stale.size) requestAnimationFrame(() => this.draw());
    for (const part of parts) this.stale.add(part);
  }

  draw() {
    const { stale } = this;
    try {
      if (stale.has('search')) this.search();
      this.scene.moveTo(this.moment);
      if (stale.has('panels')) for (const show of [showMoment, showMatches, showDetails, showHolders, markCulprit]) show(this);
      if (stale.has('chart')) this.chart.draw();
      if (stale.has('map')) this.map.draw(), showMapHint(this);
    } finally {
      stale.clear();
    }
  }
}

const prefersDark = matchMedia('(prefers-color-scheme: dark)');
const applyTheme = dark => document.documentElement.dataset.theme = dark ? 'dark' : 'light';
applyTheme(prefersDark.matches);

let app;
const ready = unpack(byId('data').textContent).then(recording => {
  app = new App(recording);
}).catch(error => {
  having(byId('status'), { hidden: false, textContent: `This page cannot be shown: ${error.message}. It may be cut short, or the browser too old.` });
  throw error;
});
