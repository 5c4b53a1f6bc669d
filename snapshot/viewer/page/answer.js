// Explain's answer.

const MOST_CHIPS = 8;

function showAnswer(app) {
  const { history } = app, why = history.explanation, panel = byId('answer');
  const findings = why?.findings ?? [], advice = why?.advice ?? [], trials = why?.trials ?? [];
  const [tone, verdict] = history.failures.length ? ['bad', 'Out of memory'] : !why ? ['unknown', 'Not explained'] :
    findings.length ? ['warn', 'No failure'] : ['good', 'No failure'];
  const column = (kind, title, items) => items.length > 0 && element(`div.column.${kind}`, element('h3', title), items);
  const columns = [
    column('findings', history.failures.length ? 'Why' : 'Findings', findings.map((finding, f) => findingItem(app, finding, history.culprits[f] ?? []))),
    column('advice', 'What would help', advice.map(adviceItem)),
    column('trials', 'Replays · peak reserved', trialRows(trials, why?.limit_bytes)),
  ].filter(Boolean);
  const notes = [...new Set([...why?.notes ?? [], ...history.notes])].map(sentence);
  const foot = [
    ...history.lacks.map(text => element('p', element('span.tag.warn', 'Missing'), sentence(text))),
    notes.length > 0 && element('p', element('span.tag', 'Note'), notes.join(' ')),
  ].filter(Boolean);
  const fold = button('.link', () => fold.textContent = panel.classList.toggle('folded') ? 'More' : 'Less', 'Less');

  panel.className = `card ${tone}`;
  fill(panel,
    element('div.verdict', element(`span.tag.${tone}`, verdict),
      having(element('p', why ? why.summary : sentence(history.unexplained)), { id: 'summary' }), columns.length + foot.length > 0 && fold),
    columns.length > 0 && element('div.columns', columns),
    foot.length > 0 && element('div.notes', foot));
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
  return element('div.item',
    element('p', element('span.tag', `${finding.cause.replace('-', ' ')} · ${formatSize(finding.bytes)}`), finding.message),
    named.length > 0 && chips,
    finding.details && element('details', element('summary', 'Details'), finding.details.map(line => element('p', line))));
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
  return element('div.item', element('p', basis, message), setting && element('div.setting', code, copy));
}

function trialRows(trials, limit) {
  const most = Math.max(limit, ...trials.map(trial => trial.peak_reserved_bytes), 1);
  return trials.map(({ name, fits, peak_reserved_bytes: peak }) => having(
    element(`div.trial.${fits ? 'fits' : 'fails'}`, element('b', fits ? '✓' : '✕'), element('span.grow', name), meter(peak / most), element('span', fits ? formatSize(peak) : 'fails')),
    { title: fits ? `${name}: fits, in ${formatSize(peak)}` : `${name}: runs out of memory, having reserved ${formatSize(peak)}` }));
}

// markCulprit shows which of the answer's blocks is selected.
function markCulprit(app) {
  for (const chip of byId('answer').querySelectorAll('.culprit')) setPressed(chip, Number(chip.value) === app.selection?.block);
}
