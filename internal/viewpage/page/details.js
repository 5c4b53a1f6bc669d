// What is selected: a block, a segment, an annotation or an event.

function showDetails(app) {
  const { selection } = app, panel = byId('details');
  if (!selection) {
    fill(panel, element('p.hint.faint', 'Click a block in the map to see its stack.'));
    return;
  }
  const kind = Object.keys(selection)[0];
  const describe = { block: blockDetails, segment: segmentDetails, range: rangeDetails, event: eventDetails }[kind];
  const { mark, title, facts, lead, more, stacks } = describe(app, selection[kind]);
  const list = element('dl', facts.filter(fact => fact && fact[1]).map(([name, value]) => [element('dt', name), element('dd', value)]));
  const figures = element('div.figures', lead, list, more);
  const head = element('div.bar', mark, element('h2', title), element('span.grow', stateTag(app)),
    kind !== 'event' && button('', () => app.goTo(selection, true), 'Zoom to it'),
    having(button('', () => app.deselect(), '✕'), { title: 'Clear the selection (Esc)' }));
  const key = [selection, app.matches, JSON.stringify(stacks)];
  if (panel.key?.every((part, i) => part === key[i]) && panel.querySelector('.bar')) { // keep what was unfolded and scrolled
    panel.querySelector('.bar').replaceWith(head);
    panel.querySelector('.figures').replaceWith(figures);
    return;
  }
  panel.key = key;
  fill(panel, head, element('div.body', figures, stacks.map(([name, stack, whyNone]) => [element('h3', name), stackList(app, stack, whyNone)])));
}

function stateTag(app) {
  const { history, selection, moment } = app, life = app.selectedLife(), tag = (tone, text) => element(`span.tag${tone}`, text);
  if (!life || 'range' in selection) return null;
  if (moment < life.from) return tag('', 'not there yet');
  if (moment >= life.until) return tag('', 'gone by now');
  return 'block' in selection && (moment < history.blocks.freed[selection.block] ? tag('.good', 'live') : tag('.warn', 'pending free'));
}

// momentLink is a button that goes to a moment of a life, or words for one that is outside the trace.
function momentLink(app, m, ifNever) {
  const { history } = app;
  if (m === 0) return history.events.length ? 'before the trace began' : '';
  if (m > history.now) return ifNever;
  const go = () => {
    app.setMoment(m, true);
    app.showResult('time');
  };
  return button('.link', go, m === history.now ? 'after the trace ended' : history.momentName(m).replace('Event', 'event'));
}

function registrationFact(app, segment) {
  const { history } = app;
  if (!history.communicators.length || !segment || segment.loose) return null;
  if (history.registrationIsLost(segment)) return ['Registered', 'not known: it was released before the snapshot'];
  const names = segment.registered.map(name => element('span', swatch(history.holderColours.get(name), '.holder'), name));
  return ['Registered', element('span.keys', names.length ? names : element('span', 'with no communicator'), element('span.faint', asOfSnapshot(app)))];
}

function blockDetails(app, b) {
  const { history, scene } = app, { blocks, recording: { texts, origins } } = history;
  const size = blocks.size[b], [from, freed, until] = [blocks.from[b], blocks.freed[b], blocks.until[b]];
  const segment = history.isLive(b, app.moment) && scene.segmentAt(blocks.position[b]), finding = history.blame.get(b);
  const lasted = from > 0 && freed < history.now &&
    ` after ${history.timed ? formatMicros(history.micros(freed) - history.micros(from)) : formatCount(freed - from, 'event')}`;
  return {
    mark: swatch(history.colourOf(b)),
    title: `Block of ${formatSize(size)}`,
    lead: finding && element('p.blame', finding.cause === 'pinned' ? 'This block pins its segment.' : `The finding “${finding.cause}” names this block.`),
    facts: [
      ['Label', texts[origins.label[blocks.origin[b]]]],
      ['Address', [element('span.mono', history.address(blocks.position[b])), !history.profiled && ` on stream ${texts[blocks.stream[b]]}`]],
      ['Requested', !history.profiled && blocks.slack[b] < size && formatCount(size - blocks.slack[b], 'byte')],
      ['Segment', segment && !segment.loose &&
        button('.link', () => app.select({ segment: new SegmentLife(history, segment, app.moment) }), `${formatSize(segment.size)}, of which ${formatSize(segment.size - segment.used)} is free`)],
      registrationFact(app, segment),
      ['Allocated', momentLink(app, from)],
      ['During', history.rangesAt(from).join(' › ')],
      ['Freed', history.events.length > 0 && [momentLink(app, freed, 'not before the snapshot'), lasted && element('span.faint', lasted)]],
      until > freed + 1 && ['Reusable', momentLink(app, until, 'not before the snapshot')],
    ],
    stacks: [['Allocated by', origins.stack[blocks.origin[b]], whyNoStack(history, from)], ...blocks.freer[b] ? [['Freed by', blocks.freer[b]]] : []],
  };
}

// MOST_CHANGES is how many of a segment's maps and unmaps are listed on each side of the moment.
const MOST_CHANGES = 5;

function segmentDetails(app, selected) {
  const { history, scene } = app, { spans } = history, segment = scene.mapped.find(each => selected.isIn(each));
  // A run of pages grows and shrinks, so it is described as it is at the moment.
  const life = segment ? new SegmentLife(history, segment, app.moment) : selected, shown = segment ?? selected.segment;
  return {
    mark: swatch('', '.free'),
    title: `Segment of ${formatSize(shown.size)}`,
    facts: [
      ['Address', [element('span.mono', history.address(shown.position)), ` on stream ${shown.stream}`]],
      ['Pool', [shown.pool, ...shown.flags & SMALL ? ['for small blocks'] : [], ...segmentStates(history, shown)].join(', ')],
      segment && ['In use', `${formatSize(segment.used)} in ${formatCount(segment.end - segment.first, 'block')}`],
      segment && ['Free', `${formatSize(segment.size - segment.used)}, at most ${formatSize(scene.largestFree(segment))} in one piece`],
      registrationFact(app, segment),
      ['Reserved', !(shown.flags & PAUSED) && momentLink(app, life.from)],
      ['Released', history.events.length > 0 && momentLink(app, life.until, 'not before the snapshot')],
    ],
    more: shown.flags & EXPANDABLE && life.changes.length > 0 && changeList(app, life.changes),
    stacks: [['Reserved for', spans.stack[life.firstSpan], whyNoStack(history, life.from)]],
  };
}

// changeList lists the maps and unmaps that are nearest to the moment, and says how many it leaves out.
function changeList(app, changes) {
  const next = firstWhere(0, changes.length, i => changes[i] > app.moment);
  const first = clamp(next - MOST_CHANGES, 0, Math.max(changes.length - 2 * MOST_CHANGES, 0)), end = Math.min(first + 2 * MOST_CHANGES, changes.length);
  const leftOut = (n, when) => n > 0 && element('p.step.faint', `${formatCount(n, `${when} change`)} not listed`);
  return element('div.changes', element('h3', 'History'), leftOut(first, 'earlier'),
    changes.slice(first, end).map(m => element('p.step', momentLink(app, m), ` ${app.history.describe(m)}`)),
    leftOut(changes.length - end, 'later'));
}

function rangeDetails(app, range) {
  const { history } = app, { values } = history.allocated, from = history.ranges.from[range], last = history.ranges.until[range] - 1;
  const peak = history.rangePeak(range), change = values[last] - values[Math.max(from - 1, 0)];
  return {
    mark: swatch('var(--accent)'),
    title: 'Annotation',
    facts: [
      ['Name', history.rangeName(range)],
      ['From', momentLink(app, from)],
      ['To', momentLink(app, last)],
      ['Most live', [`${formatSize(values[peak])} at `, momentLink(app, peak)]],
      ['Change', change ? `${formatSize(Math.abs(change))} ${change > 0 ? 'more' : 'less'} is live at its end` : 'as much is live at its end as before it'],
    ],
    stacks: [],
  };
}

function eventDetails(app, event) {
  const { history } = app, { size, free, stream, stack, label } = history.other(event), failed = history.action(event) === 'oom';
  return {
    mark: failed && swatch('var(--bad)'),
    title: failed ? `Failed request for ${formatSize(size)}` : history.action(event),
    facts: [
      ['Label', label],
      ['When', momentLink(app, event + 1)],
      ['Stream', !history.profiled && stream],
      failed ? ['Device', `${formatSize(free)} free`] : ['Size', formatSize(size)],
      failed && history.hasReserved && ['Cache', `${formatSize(history.reserved.values[event] - history.active.values[event])} free`],
    ],
    stacks: [[failed ? 'Requested by' : 'Stack', stack, whyNoStack(history, event + 1)]],
  };
}
