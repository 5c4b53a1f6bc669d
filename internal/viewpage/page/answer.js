// Explain's answer.

const MOST_CHIPS = 8;

// verdictOf returns the tone and the words of the tag. It goes by the explanation alone if there is one, so that it agrees with the summary.
function verdictOf({ explanation, failures, sound, request }) {
  if (!explanation) return failures.length ? ['bad', 'Out of memory'] : ['unknown', 'Not explained'];
  if (explanation.failure) return ['bad', 'Out of memory'];
  return [sound ? 'good' : 'warn', request ? 'The request fits' : 'No failure recorded'];
}

function showAnswer(app) {
  const { history } = app, why = history.explanation, panel = byId('answer');
  const findings = why?.findings ?? [], advice = why?.advice ?? [], trials = why?.trials ?? [];
  const [tone, verdict] = verdictOf(history), failed = tone === 'bad';
  const column = (kind, title, items) => items.length > 0 && element(`div.column.${kind}`, element('h3', title), element('div', items));
  const columns = [
    column('findings', failed ? 'Why' : 'Findings', findings.map((finding, f) => findingItem(app, finding, history.culprits[f] ?? []))),
    column('advice', 'What would help', advice.map(adviceItem)),
    column('trials', why?.limit_bytes ? 'Replays, and what each needs' : 'Replays, and what each reserves', trialRows(trials, history.limitBelow)),
  ].filter(Boolean);
  const notes = [
    why?.limit_basis && element('span', element('span.tag', `limit ${formatLimit(history)}`), sentence(why.limit_basis)),
    ...(why ? why.notes ?? [] : history.notes).map(note => element('span', element('span.tag', 'note'), sentence(note))),
  ].filter(Boolean);
  const fold = button('.link', () => app.foldAnswer(!app.folded), app.folded ? 'More' : 'Less');

  panel.className = `card ${tone}${app.folded ? ' folded' : ''}`;
  fill(panel,
    element('div.verdict', element(`span.tag.${tone}`, verdict),
      having(element('p', why ? why.summary : sentence(history.unexplained)), { id: 'summary' }), columns.length + notes.length > 0 && fold),
    columns.length > 0 && element('div.columns', columns),
    notes.length > 0 && element('div.notes', notes));
}

function findingItem(app, finding, blocks) {
  const { history } = app, chips = element('div.chips'), named = blocks.filter(b => b >= 0);
  const chip = b => having(button('.culprit', () => {
    app.setMoment(app.explainedMoment(), true);
    app.goTo({ block: b });
  }, swatch(history.colourOf(b)), formatSize(history.blocks.size[b])), { title: `${history.address(history.blocks.position[b])} · ${history.siteOf(b)}`, value: b });
  const showChips = n => fill(chips, named.slice(0, n).map(chip),
    named.length > n && button('.link', () => showChips(n + 10 * MOST_CHIPS), `${formatNumber(named.length - n)} more`));
  showChips(MOST_CHIPS);
  const undescribed = named.filter(b => !finding.details?.some(line => line.includes(history.address(history.blocks.position[b])))).length;
  return element('div.item',
    element('p', element('span.tag', `${finding.cause.replaceAll('-', ' ')} · ${formatSize(finding.bytes)}`), unbroken(finding.message)),
    named.length > 0 && [chips, omissionNote(history, finding, named)],
    finding.details && element('details', element('summary', 'Details'), finding.details.map(line => element('p', line)),
      undescribed > 0 && element('p', `${formatCount(undescribed, 'more block')} not described here; their buttons are above.`)));
}

// omissionNote says so if a finding about the free space in segments names only some of the blocks in them.
function omissionNote(history, finding, named) {
  if (finding.cause !== 'pinned' && finding.cause !== 'stranded') return null;
  const scene = new Scene(history), m = history.explanation.moment;
  scene.moveTo(m);
  let live = 0, free = 0;
  for (const segment of new Set(named.map(b => scene.segmentAt(history.blocks.position[b])).filter(Boolean))) {
    live += scene.live.subarray(segment.first, segment.end).filter(b => m < history.blocks.freed[b]).length;
    free += segment.size - segment.used;
  }
  const omissions = [
    live > named.length && `these are ${formatNumber(named.length)} of the ${formatNumber(live)} live blocks in their segments`,
    free < finding.bytes && `${formatSize(finding.bytes - free)} of the free memory is in other segments`,
  ].filter(Boolean);
  return omissions.length > 0 && element('p.faint.partial', `A partial list: ${omissions.join(', and ')}.`);
}

function adviceItem({ message, setting, replayed }) {
  const code = element('code', setting), copy = button('', async () => {
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(setting);
      copy.textContent = 'Copied';
    } catch {
      copy.textContent = 'Press Ctrl+C';
    }
  }, 'Copy');
  const basis = replayed ? having(element('span.tag.good', 'replayed'), { title: 'A replay of the trace showed this to work.' }) :
    having(element('span.tag.warn', 'inferred'), { title: 'This follows from the findings, and was not replayed.' });
  return element('div.item', element('p', basis, unbroken(message)), setting && element('div.setting', code, copy));
}

function trialRows(trials, limitBelow) {
  // A trial also fits under a limit at which it makes no retry, if the program can have had that limit.
  const unretried = trial => trial.no_retries_from_bytes < limitBelow ? trial.no_retries_from_bytes : 0;
  const bytesOf = trial => trial.needs_bytes ?? (trial.fits ? trial.peak_reserved_bytes : unretried(trial)), most = Math.max(...trials.map(bytesOf), 1);
  return trials.map(trial => {
    const { name, fits } = trial, bytes = bytesOf(trial);
    const [kind, mark, outcome] = fits ? ['fits', '✓', 'fits'] :
      bytes ? ['might', '?', `fits if the limit was at least ${formatSize(bytes)}`] : ['fails', '✕', 'runs out of memory'];
    return having(element(`div.trial.${kind}`, element('b', mark),
      element('span.grow', name, trial.as_recorded && element('span.faint', ' as recorded'),
        trial.no_retries_from_bytes && element('span.faint', unbroken(` · no retries from ${formatSize(trial.no_retries_from_bytes)}`))),
      meter(bytes / most), element('span', bytes ? formatSize(bytes) : fits ? 'fits' : 'fails'),
    ), { title: `${name}: ${outcome}` });
  });
}

// formatLimit writes the limit, or the range in which it lay.
function formatLimit({ limit, limitBelow }) {
  return formatSize(limit) + (limitBelow > limit && formatSize(limitBelow) !== formatSize(limit) ? ` to ${formatSize(limitBelow)}` : '');
}

// markCulprit shows which of the answer's blocks is selected.
function markCulprit(app) {
  for (const chip of byId('answer').querySelectorAll('.culprit')) setPressed(chip, Number(chip.value) === app.selection?.block);
}
