// Who holds the memory at the moment, by site, which is also the key to the colours. With a search it lists the matches, by size.

const FIRST_ROWS = 30, MORE_ROWS = 200;

const matchingBlocks = (matches, { live, moment }) => live.filter(b => matches.blocks[b] && moment < matches.history.blocks.freed[b]);
const matchingSegments = (matches, scene) => scene.mapped.filter(segment => matches.hasSegment(segment));
const describeSegments = segments => `${formatSize(segments.reduce((sum, s) => sum + s.size, 0))} in ${formatCount(segments.length, 'segment')}`;

function showHolders(app) {
  const { history, moment, scene, matches } = app, list = byId('holder-list'), searching = Boolean(matches) && matches.site === undefined;
  if (list.matches !== matches) {
    // A chosen site opens in its place, so the list of sites stays as it is.
    if (searching || list.searching) having(list, { scrollTop: 0, lengths: {} });
    having(list, { matches, searching });
  }
  list.lengths ??= {};
  const blocks = searching ? matchingBlocks(matches, scene) : scene.live.filter(b => moment < history.blocks.freed[b]);
  const focused = list.querySelector(':focus')?.value;
  byId('holders').classList.toggle('matches', Boolean(matches));
  byId('holders').classList.toggle('searching', searching);
  byId('holder-title').textContent = searching ? 'Matches' : 'Who holds the memory';
  byId('holder-count').textContent = searching && !matches.blockCount ? '' : formatCount(blocks.length, 'live block');
  if (searching) fill(list, matchSections(app, blocks));
  else fill(list, siteRows(app, blocks), unseenNote(history, moment), !history.allocated.values[moment] && element('p.faint', 'Nothing is allocated at this moment.'));
  if (focused) list.querySelector(`[value="${focused}"]`)?.focus({ preventScroll: true });
}

// unseenNote says so if the allocator's own count is not the sum of the list.
function unseenNote(history, moment) {
  const bytes = history.unseen[moment];
  return bytes && element('p.faint.partial', `The allocator counts ${formatSize(Math.abs(bytes))} ${bytes > 0 ? 'more' : 'less'} than these blocks, because the file misses some of its calls.`);
}

// listRow returns a line of a list. Its key keeps the focus on it when the list is made again.
function listRow({ key, colour, name, note, bytes, most, chosen, onclick }) {
  const made = button('.holder-row', onclick,
    swatch(colour), element('span.grow', name), element('span.faint', note), element('b', formatSize(bytes)), meter(bytes / most, colour));
  setPressed(made, chosen);
  return having(made, { value: key });
}

// largestRows lists the largest of some items. If it leaves any out it says so, with a button for more.
function largestRows(app, noun, items, bytesOf, rowOf, { first = FIRST_ROWS, summed = true } = {}) {
  const { lengths } = byId('holder-list'), length = lengths[noun] ?? first, largest = [];
  let restBytes = 0;
  // There may be a million items, so they are not all sorted.
  for (const item of items) {
    const bytes = bytesOf(item);
    restBytes += bytes;
    if (largest.length === length && bytes <= bytesOf(largest[length - 1])) continue;
    largest.splice(firstWhere(0, largest.length, i => bytesOf(largest[i]) < bytes), 0, item);
    if (largest.length > length) largest.pop();
  }
  for (const item of largest) restBytes -= bytesOf(item);
  const more = () => {
    lengths[noun] = length + MORE_ROWS;
    app.redraw('panels');
  };
  const rest = items.length - largest.length;
  return [
    largest.map(item => rowOf(item, bytesOf(largest[0]))),
    rest > 0 && element('p.faint.partial', `${formatCount(rest, `more ${noun}`)}${summed ? `, with ${formatSize(restBytes)},` : ''} not listed. `, button('.link', more, 'Show more')),
  ];
}

function siteRows(app, blocks) {
  const { history, recording, matches } = app, { site, size } = history.blocks, sites = [];
  const bytes = new Float64Array(recording.sites.length), counts = new Int32Array(recording.sites.length);
  for (const b of blocks) {
    if (counts[site[b]]++ === 0) sites.push(site[b]);
    bytes[site[b]] += size[b];
  }
  return largestRows(app, 'site', sites.sort((x, y) => x - y), s => bytes[s], (s, most) => {
    const chosen = matches?.site === s, name = recording.siteName(s);
    const onclick = () => {
      if (chosen) app.clearSearch();
      else app.highlightSite(s);
      app.showResult('holders');
    };
    const row = listRow({
      key: `site${s}`, colour: SITE_COLOURS[history.siteColour[s]], name: shortSite(name), note: `×${formatNumber(counts[s])}`, bytes: bytes[s], most, chosen, onclick,
    });
    return [having(row, { title: name }), chosen && element('div.of-site', blockRows(app, blocks.filter(b => site[b] === s), b => history.address(history.blocks.position[b]), { first: 5 }))];
  });
}

function blockRows(app, blocks, nameOf, options) {
  const { history } = app, { size, from } = history.blocks;
  return largestRows(app, 'block', blocks, b => size[b], (b, most) => listRow({
    key: `block${b}`, colour: history.colourOf(b), name: nameOf(b), note: from[b] > 0 && from[b] < history.now && `event ${formatNumber(from[b])}`,
    bytes: size[b], most, chosen: app.selection?.block === b, onclick: () => app.goTo({ block: b }),
  }), options);
}

function matchSections(app, live) {
  const { matches } = app;
  if (!matches.found) return element('p.faint', 'No frame, label, annotation, pool, communicator or address matches.');
  return [matches.blockCount > 0 && blockSummary(app, live), matches.ranges.length > 0 && rangeSection(app),
    matches.blockCount > 0 && blockSection(app, live), matches.hasSegments && segmentSection(app)];
}

// mostOf says when the most bytes matched.
function mostOf(app, series) {
  const m = series.extreme(0, app.history.now, 1);
  if (!app.history.events.length || !series.values[m]) return null;
  const go = () => app.setMoment(m, true);
  return [` The most was ${formatSize(series.values[m])}: `, button('.link', go, app.history.momentName(m).toLowerCase()), '.'];
}

function blockSummary(app, live) {
  const { matches, moment } = app;
  return element('p.summary', element('b', `${formatSize(matches.blockBytes.values[moment])} live now`),
    `, in ${formatNumber(live.length)} of the ${formatCount(matches.blockCount, 'block')} that match.`, mostOf(app, matches.blockBytes),
    matches.ranges.length > 0 && ' A block matches an annotation if it was allocated during it.');
}

function blockSection(app, live) {
  const { history, matches } = app, nameOf = b => history.siteOf(b);
  if (!live.length) return [element('h3', 'The largest at any time'), blockRows(app, matches.allBlocks(), nameOf, { summed: false })];
  const manySites = live.some(b => history.blocks.site[b] !== history.blocks.site[live[0]]);
  return [manySites && [element('h3', 'Live now, by site'), siteRows(app, live)], element('h3', 'Live now, by size'), blockRows(app, live, nameOf)];
}

function rangeSection(app) {
  const { history, matches } = app;
  matches.rangePeaks ??= new Map(matches.ranges.map(r => [r, history.allocated.values[history.rangePeak(r)]]));
  return [element('h3', `${formatCount(matches.ranges.length, 'annotation')}, by the most that was live`),
    largestRows(app, 'annotation', matches.ranges, r => matches.rangePeaks.get(r), (r, most) => listRow({
      key: `range${r}`, colour: 'var(--accent)', name: history.rangeName(r), note: `event ${formatNumber(history.ranges.from[r])}`,
      bytes: matches.rangePeaks.get(r), most, chosen: app.selection?.range === r, onclick: () => app.goTo({ range: r }, true),
    }), { first: 5, summed: false })];
}

function segmentSection(app) {
  const { history, matches, scene, moment } = app, segments = matchingSegments(matches, scene);
  const unrecorded = matches.holders.length > 0 && history.heldFrom > 0 && history.events.length > 0;
  const since = history.heldFrom > history.now ? 'the snapshot' : `event ${formatNumber(history.heldFrom)}`;
  return [
    element('p.summary', element('b', describeSegments(segments)), matches.holders.length && asOfSnapshot(app) || ' now', '.', !unrecorded && mostOf(app, matches.segmentBytes),
      unrecorded && ` The file does not record the registrations before ${since}, so the chart leaves that time out.`),
    largestRows(app, 'segment', segments, s => s.size, (segment, most) => listRow({
      key: `segment${segment.position}`, colour: 'var(--edge)', name: history.address(segment.position), note: `${formatSize(segment.used)} in use`,
      bytes: segment.size, most, chosen: Boolean(app.selection?.segment?.isIn(segment)), onclick: () => app.goTo({ segment: new SegmentLife(history, segment, moment) }),
    })),
  ];
}
