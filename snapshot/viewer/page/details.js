// What is selected: a block, a segment or an event.

function showDetails(app) {
  const { selection } = app, panel = byId('details');
  if (!selection) {
    fill(panel, element('p.hint.faint', 'Click a block in the map to see its stack.'));
    return;
  }
  const { mark, title, facts, lead, stacks } = 'block' in selection ? blockDetails(app, selection.block) :
    'span' in selection ? segmentDetails(app, selection.span) : eventDetails(app, selection.event);
  const list = element('dl', facts.filter(fact => fact && fact[1]).map(([name, value]) => [element('dt', name), element('dd', value)]));
  const head = element('div.bar', mark, element('h2', title), element('span.grow', stateTag(app)),
    !('event' in selection) && button('', () => app.goTo(selection, true), 'Zoom to it'),
    having(button('', () => app.select(null), '✕'), { title: 'Clear the selection (Esc)' }));
  if (panel.shown?.selection === selection && panel.shown.matches === app.matches) { // keep what was unfolded and scrolled
    panel.querySelector('.bar').replaceWith(head);
    panel.querySelector('dl').replaceWith(list);
    return;
  }
  panel.shown = { selection, matches: app.matches };
  fill(panel, head, element('div.body', lead, list, stacks.map(([name, stack]) => [element('h3', name), stackList(app, stack)])));
}

function stateTag({ history, selection, moment }) {
  const tag = (tone, text) => element(`span.tag${tone}`, text);
  if ('event' in selection) return null;
  const [table, i] = 'block' in selection ? [history.blocks, selection.block] : [history.spans, selection.span];
  if (moment < table.from[i]) return tag('', 'not there yet');
  if (moment >= table.until[i]) return tag('', 'gone by now');
  return table.freed && (moment < table.freed[i] ? tag('.good', 'live') : tag('.warn', 'pending free'));
}

// momentLink is a button that goes to a moment of a life, or words for one that is outside the trace.
function momentLink(app, m, ifNever) {
  const { history } = app;
  if (m === 0) return history.events.length ? 'before the trace began' : '';
  if (m > history.now) return ifNever;
  return button('.link', () => app.setMoment(m, true), m === history.now ? 'after the trace ended' : history.momentName(m).replace('Event', 'event'));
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
      ['Address', [element('span.mono', history.address(blocks.position[b])), ` on stream ${texts[blocks.stream[b]]}`]],
      ['Requested', blocks.slack[b] < size && formatCount(size - blocks.slack[b], 'byte')],
      ['Segment', segment && !segment.loose &&
        button('.link', () => app.select({ span: segment.spans[0] }), `${formatSize(segment.size)}, of which ${formatSize(segment.size - segment.used)} is free`)],
      registrationFact(app, segment),
      ['Allocated', momentLink(app, from)],
      ['Freed', history.events.length > 0 && [momentLink(app, freed, 'not before the snapshot'), lasted && element('span.faint', lasted)]],
      until > freed + 1 && ['Reusable', momentLink(app, until, 'not before the snapshot')],
    ],
    stacks: [['Allocated by', origins.stack[blocks.origin[b]]], ...blocks.freer[b] ? [['Freed by', blocks.freer[b]]] : []],
  };
}

function segmentDetails(app, s) {
  const { history, scene } = app, { spans, recording: { texts } } = history, segment = scene.segments.find(each => each.spans.includes(s));
  return {
    mark: swatch('', '.free'),
    title: `Segment of ${formatSize(segment?.size ?? spans.size[s])}`,
    facts: [
      ['Address', [element('span.mono', history.address(segment?.position ?? spans.position[s])), ` on stream ${texts[spans.stream[s]]}`]],
      ['Pool', [texts[spans.pool[s]], ...spans.flags[s] & SMALL ? ['for small blocks'] : [], ...segmentStates(history, { flags: spans.flags[s] })].join(', ')],
      segment && ['In use', `${formatSize(segment.used)} in ${formatCount(segment.end - segment.first, 'block')}`],
      segment && ['Free', `${formatSize(segment.size - segment.used)}, at most ${formatSize(scene.largestFree(segment))} in one piece`],
      registrationFact(app, segment),
      ['Reserved', !(spans.flags[s] & PAUSED) && momentLink(app, spans.from[s])],
      ['Released', history.events.length > 0 && momentLink(app, spans.until[s], 'not before the snapshot')],
    ],
    stacks: [['Reserved for', spans.stack[s]]],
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
      ['Stream', stream],
      failed ? ['Device', `${formatSize(free)} free`] : ['Size', formatSize(size)],
      failed && history.spans.length > 0 && ['Cache', `${formatSize(history.reserved.values[event] - history.active.values[event])} free`],
    ],
    stacks: [[failed ? 'Requested by' : 'Stack', stack]],
  };
}

// stackList lists a stack, innermost first. The user's frame is marked, and runs of a framework's are folded.
function stackList(app, stack) {
  const { recording } = app, frames = recording.framesOf(stack), user = recording.stacks.user[stack], found = app.matches?.frames;
  if (!frames.length) return element('p.faint', 'No stack was recorded.');
  const row = i => {
    const { name, brief, where } = recording.frame(frames[i]);
    return element(`div.frame${i === user ? '.user' : ''}${found?.[frames[i]] ? '.found' : ''}`,
      having(element('span.name', brief.split(' (')[0]), { title: name }),
      having(element('span.where', having(element('bdi', where), { dir: 'ltr' })), { title: where }));
  };
  const foldable = i => i < frames.length && i !== user && !recording.frames.mine[frames[i]], parts = [];
  for (let i = 0; i < frames.length;) {
    const run = [];
    while (foldable(i)) run.push(i++);
    if (run.length > 1) {
      const fold = element('details', element('summary', `${run.length} framework frames`), run.map(row));
      parts.push(having(fold, { open: run.some(j => found?.[frames[j]]) }));
    } else {
      parts.push(row(run[0] ?? i++));
    }
  }
  return element('div.stack', parts);
}
