// Finding blocks, segments and annotations.

// Matches is some blocks, segments and annotations, their bytes over time, and an order in which to step through them.
class Matches {
  // hasSpan tests what never changes of a span, and hasHolder the name of a communicator.
  constructor(history, { hasBlock, hasSpan = () => false, hasHolder = () => false, hasRange = () => false }) {
    const { blocks, spans, ranges } = history, moments = history.now + 1;
    Object.assign(this, { history, hasSpan, hasHolder, hasRange });
    this.ranges = [...ranges.name.keys()].filter(hasRange).sort((x, y) => ranges.from[x] - ranges.from[y]);
    this.inRanges = this.ranges.length > 0 && new Series(moments, add => this.ranges.forEach(r => add(ranges.from[r], ranges.until[r], 1)));
    const inRange = this.inRanges.values;
    this.blocks = new Uint8Array(blocks.length);
    this.blockCount = 0;
    for (let b = 0; b < blocks.length; b++) {
      if (!hasBlock(b) && !inRange?.[blocks.from[b]]) continue;
      this.blocks[b] = 1;
      this.blockCount++;
    }
    this.blockBytes = this.blockCount > 0 && new Series(moments, add => {
      for (let b = 0; b < blocks.length; b++) if (this.blocks[b]) add(blocks.from[b], blocks.freed[b], blocks.size[b]);
    });
    this.holders = history.communicators.filter(hasHolder);
    const periods = this.segmentPeriods();
    this.hasSegments = periods.length > 0 || this.holders.length > 0;
    this.segmentBytes = (this.hasSegments || !this.blockCount) && new Series(moments, add => {
      for (const { span, from, until } of periods) add(from, until, spans.size[span]);
    });
    this.series = this.blockBytes || this.segmentBytes;
  }

  get found() {
    return this.blockCount > 0 || this.hasSegments || this.ranges.length > 0;
  }

  // segmentPeriods returns when each span matches, without overlaps. A communicator's
  // spans match only while it is known to hold them: the snapshot says nothing of earlier moments.
  segmentPeriods() {
    const { history } = this, { spans, held, now, recording: { texts } } = history, all = [];
    const add = (span, from, until) => all.push({ span, from: Math.max(from, spans.from[span]), until: Math.min(until, spans.until[span]) });
    for (let s = 0; s < spans.length; s++) {
      if (this.hasSpan(s)) add(s, 0, now + 1);
      else if (history.heldFrom > now && history.registrations[spans.registered[s]].some(this.hasHolder)) add(s, now, now + 1);
    }
    for (let r = 0; r < held.length; r++) {
      if (!this.holders.includes(texts[held.holder[r]])) continue;
      for (const s of history.spansIn(held.position[r], held.size[r])) {
        if (spans.from[s] < held.until[r] && held.from[r] < spans.until[s]) add(s, Math.max(held.from[r], history.heldFrom), held.until[r]);
      }
    }
    const merged = [];
    for (const period of all.filter(each => each.from < each.until).sort((x, y) => x.span - y.span || x.from - y.from)) {
      const last = merged.at(-1);
      if (last?.span === period.span && period.from <= last.until) last.until = Math.max(last.until, period.until);
      else merged.push(period);
    }
    return merged;
  }

  // hasSegment reports whether a segment of a scene matches at the scene's moment.
  hasSegment(segment) {
    return this.hasSegments && (segment.registered.some(this.hasHolder) || segment.spans.some(this.hasSpan));
  }

  // allBlocks returns the blocks that match, by age.
  allBlocks() {
    return this.blockList ??= this.history.layers.changes.filter(b => b >= 0 && this.blocks[b]);
  }

  // steps returns the matches in the order in which Enter visits them: the annotations; or else the
  // blocks by age, and then the segments of the scene.
  steps(scene) {
    if (this.ranges.length) return { kind: 'range', list: this.ranges, segments: [] };
    return { kind: 'block', list: this.allBlocks(), segments: scene.mapped.filter(segment => this.hasSegment(segment)) };
  }

  // placeOf returns the place of a selection among the steps, or -1, and how many steps there are.
  placeOf(selection, scene) {
    const { kind, list, segments } = this.steps(scene), segment = segments.findIndex(each => selection?.segment?.isIn(each));
    return { index: segment >= 0 ? list.length + segment : list.indexOf(selection?.[kind]), count: list.length + segments.length };
  }

  // step returns the match after a selection or before it, or null. It starts with one that is there at the scene's moment.
  step(by, selection, scene) {
    const { history } = this, { kind, list, segments } = this.steps(scene), { index, count } = this.placeOf(selection, scene), m = scene.moment;
    if (!count) return null;
    const isThere = kind === 'block' ? b => history.isLive(b, m) : r => history.ranges.until[r] > m;
    const next = index >= 0 ? (index + by + count) % count : Math.max(list.findIndex(isThere), 0);
    return next < list.length ? { [kind]: list[next] } : { segment: new SegmentLife(history, segments[next - list.length], m) };
  }
}

function matchSite(history, site) {
  return having(new Matches(history, { hasBlock: b => history.blocks.site[b] === site }), { site });
}

// matchText finds the blocks with the text in a frame, their label or their site; the annotations with it in their name,
// and the blocks that were allocated in those; and the segments with it in a communicator or their pool.
// Hexadecimal finds what covers that address, or else the addresses that begin so.
function matchText(history, query) {
  const { recording, blocks, spans, ranges } = history, text = query.toLowerCase();
  const has = name => name.toLowerCase().includes(text);
  recording.frameTexts ??= Array.from({ length: recording.frames.length }, (_, f) => {
    const { name, brief, where } = recording.frame(f);
    return `${name} (${where})\n${brief}`.toLowerCase();
  });
  const texts = recording.texts.map(has), frames = recording.frameTexts.map(frame => frame.includes(text));
  const stacks = Array.from({ length: recording.stacks.length }, (_, s) => recording.framesOf(s).some(f => frames[f]));
  const sites = recording.sites.name.map(name => texts[name] || has(shortSite(recording.texts[name])));
  const origins = recording.origins.stack.map((s, o) => stacks[s] || texts[recording.origins.label[o]] || sites[recording.origins.site[o]]);
  const at = addressTest(history, text);
  return having(new Matches(history, {
    hasBlock: b => origins[blocks.origin[b]] || at(blocks, b),
    hasSpan: s => texts[spans.pool[s]] || at(spans, s),
    // One communicator's whole name may be the start of another's.
    hasHolder: history.communicators.includes(query) ? name => name === query : has,
    hasRange: r => texts[ranges.name[r]],
  }), { frames });
}

// addressTest returns a test of whether a row of the blocks or the spans is at the address that the text gives.
function addressTest(history, text) {
  const digits = /^(?:0x([0-9a-f]{1,16})|([0-9a-f]{8,16}))$/.exec(text)?.slice(1).join('');
  if (!digits) return () => false;
  const value = BigInt(`0x${digits}`), exact = history.position(value), ranges = [];
  history.banks.forEach((bank, i) => {
    const missing = BigInt(4 * (bank.base.length - 2 - digits.length));
    if (missing <= 0) return;
    const place = address => clamp(bank.position + Number(address - BigInt(bank.base)), bank.position, history.banks[i + 1]?.position ?? Infinity);
    const range = [place(value << missing), place((value + 1n) << missing)];
    if (range[0] < range[1]) ranges.push(range);
  });
  return (table, i) => {
    const start = table.position[i];
    if (start <= exact && exact < start + table.size[i]) return true;
    return ranges.length > 0 && ranges[firstWhere(0, ranges.length, r => ranges[r][1] > start)]?.[0] <= start;
  };
}
