// The page's state: the device, the moment, the selection and the matches. Changes are drawn once a frame.

class App {
  constructor(recording) {
    this.recording = recording;
    this.stale = new Set();
    this.histories = [];
    this.query = '';
    this.folded = false;
    this.chart = new Chart(this);
    this.map = new SegmentMap(this);
    this.address = new Address(this);

    byId('title').textContent = recording.title || 'Memory snapshot';
    document.title = `${byId('title').textContent} · segalloc`;
    const options = recording.devices.map(d => element('option', `Device ${d.ordinal}${d.failures ? ' · out of memory' : ''}`));
    fill(byId('device'), options);
    byId('device').hidden = options.length < 2;
    byId('status').hidden = true;
    byId('header').hidden = byId('main').hidden = false;
    this.address.restore(location.href);
    this.draw();

    listenToChart(this, this.chart);
    listenToMap(this, this.map);
    listenToControls(this);
    prefersDark.onchange = () => this.setTheme(this.chosenTheme);
    const resized = () => this.redraw('chart', 'map'), observer = new ResizeObserver(resized);
    observer.observe(this.chart.box);
    observer.observe(this.map.box);
    addEventListener('resize', resized);
    addEventListener('scroll', () => this.redraw('hover'));
    addEventListener('hashchange', event => this.address.restore(event.newURL)); // a drawing may have rewritten the location since
  }

  // openDevice shows a device's opening view. The search stays.
  openDevice(i) {
    const history = this.history = this.histories[i] ??= new DeviceHistory(this.recording, this.recording.devices[i]);
    byId('device').selectedIndex = i;
    this.scene = new Scene(history);
    this.matches = null;
    this.query = '';
    this.chart.open(history, this.chart.axis?.byTime);
    this.map.open(history);
    showDevice(this);
    showAnswer(this);
    this.select(this.openingSelection());
    this.setMoment(this.explainedMoment());
    this.redraw('search');
  }

  // reset goes back to the opening view of the device.
  reset(i = byId('device').selectedIndex) {
    byId('search').value = '';
    this.chart.axis = this.chart.fitted = null;
    this.folded = false;
    this.sought = null;
    this.openDevice(i);
    scrollTo(0, 0);
  }

  // openingSelection returns the failure that the answer is about, if the trace has it.
  openingSelection() {
    const event = this.history.failureAt(this.explainedMoment());
    return event < 0 ? null : { event };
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

  // setTheme takes 'light' or 'dark', or null for the browser's choice.
  setTheme(name) {
    this.chosenTheme = name;
    applyTheme(name);
    this.theme = readTheme();
    this.redraw('chart', 'map');
  }

  foldAnswer(folded) {
    this.folded = folded;
    showAnswer(this);
    this.redraw('panels');
  }

  // A selection is { block }, { segment } with a SegmentLife, { range } for an annotation, { event } or null.
  select(selection) {
    this.selection = selection;
    this.redraw('chart', 'map', 'panels');
  }

  // deselect also undoes the map's zoom, which a small block may have brought about.
  deselect() {
    this.map.view.fit();
    this.select(null);
  }

  // selectedLife returns the moments from which and up to which the selection lasts, or null for an event.
  selectedLife() {
    const { history: { blocks, ranges } } = this, { block, range, segment } = this.selection ?? {};
    if (block !== undefined) return { from: blocks.from[block], until: blocks.until[block] };
    if (range !== undefined) return { from: ranges.from[range], until: ranges.until[range] };
    return segment ?? null;
  }

  // selectedRange returns the position and size of the selection, if it is in the map at the moment.
  selectedRange() {
    const { history, scene } = this, { block, segment } = this.selection ?? {};
    scene.moveTo(this.moment);
    if (segment) return scene.mapped.find(each => segment.isIn(each));
    return history.isLive(block, this.moment) ? { position: history.blocks.position[block], size: history.blocks.size[block] } : null;
  }

  // goTo selects a block, a segment or an annotation, goes to a moment at which it is there, and brings it into view.
  goTo(selection, zoom) {
    this.select(selection);
    const { from, until } = this.selectedLife(), { axis } = this.chart;
    if ('range' in selection) {
      const span = axis.at(until) - axis.at(from);
      if (zoom) axis.centre(axis.at(from) + span / 2, span * 1.2);
      this.setMoment(this.history.rangePeak(selection.range), true);
      this.showResult('time');
      return;
    }
    if (!this.selectedRange()) this.setMoment(selection.segment?.moment ?? from, true);
    const range = this.selectedRange();
    if (range) this.map.reveal(range.position, range.size, zoom);
    this.showResult('space');
  }

  // goToFailure goes to the last failure, or from one failure to the next.
  goToFailure() {
    const { failures } = this.history, at = failures.indexOf(this.moment - 1);
    if (!failures.length) return;
    const event = at < 0 ? failures.at(-1) : failures[(at + 1) % failures.length];
    this.setMoment(event + 1, true);
    this.select({ event });
    this.showResult('time');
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
    this.showResult('details');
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

  // clearSearch also undoes the map's zoom, which a step to a small match may have brought about.
  clearSearch() {
    this.map.view.fit();
    this.highlightSite(null);
  }

  stepMatch(by) {
    this.search();
    const { matches, scene } = this;
    if (!matches?.found) return;
    scene.moveTo(this.moment);
    if (!matches.placeOf(null, scene).count) { // only segments match, and none of them is there now
      this.setMoment(matches.series.extreme(0, this.history.now, 1), true);
      scene.moveTo(this.moment);
    }
    const next = matches.step(by, this.selection, scene);
    if (next) this.goTo(next);
  }

  // showResult scrolls the page after the next drawing, so that one of the panels with these ids is in sight.
  showResult(...ids) {
    this.sought = ids;
    this.redraw('sight');
  }

  redraw(...parts) {
    if (!this.stale.size) requestAnimationFrame(() => this.draw());
    for (const part of parts) this.stale.add(part);
  }

  draw() {
    const { stale, chart, map } = this;
    try {
      if (stale.has('search')) this.search();
      this.scene.moveTo(this.moment);
      if (stale.has('panels')) for (const show of [showMoment, showMatches, showDetails, showHolders, markCulprit]) show(this);
      if (this.sought) bringIntoSight(this, this.sought);
      this.sought = null;
      map.refreshHover();
      if (stale.has('chart')) chart.draw();
      if (stale.has('map')) map.draw();
      chart.refreshHover();
      showZoom(this);
      this.address.save();
    } finally {
      stale.clear();
    }
  }
}
