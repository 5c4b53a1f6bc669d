// Finding blocks and segments.

// Matches is some blocks and spans, their bytes over time, and an order in which to step through them.
class Matches {
  constructor(history, hasBlock, hasSpan) {
    const { blocks, spans } = history;
    this.history = history;
    this.blocks = new Uint8Array(blocks.length);
    this.spans = new Uint8Array(spans.length);
    this.spanList = [];
    this.blockCount = 0;
    this.index = -1;
    for (let b = 0; b < blocks.length; b++) if (hasBlock(b)) this.blocks[b] = 1, this.blockCount++;
    for (let s = 0; s < spans.length; s++) if (hasSpan(s)) this.spans[s] = 1, this.spanList.push(s);
    this.count = this.blockCount + this.spanList.length;
    this.series = new Series(history.now + 1, add => {
      if (!this.blockCount) for (const s of this.spanList) add(spans.from[s], spans.until[s], spans.size[s]);
      for (let b = 0; b < blocks.length; b++) if (this.blocks[b]) add(blocks.from[b], blocks.freed[b], blocks.size[b]);
    });
  }

  hasSegment(segment) {
    return segment.spans.some(s => this.spans[s]);
  }

  // step returns the next match or the one before: the blocks by age, then the spans. It starts with one that is there at m.
  step(by, m) {
    const { history } = this;
    this.blockList ??= history.layers.changes.filter(b => b >= 0 && this.blocks[b]);
    if (this.index >= 0) this.index = (this.index + by + this.count) % this.count;
    else if (this.blockCount) this.index = Math.max(this.blockList.findIndex(b => history.isLive(b, m)), 0);
    else this.index = Math.max(this.spanList.findIndex(s => history.spans.from[s] <= m && m < history.spans.until[s]), 0);
    return this.index < this.blockCount ? { block: this.blockList[this.index] } : { span: this.spanList[this.index - this.blockCount] };
  }
}

function matchSite(history, site) {
  return having(new Matches(history, b => history.blocks.site[b] === site, () => false), { site });
}

// matchText finds the blocks with the text in a frame, their label or their site, and the segments with it in
// a communicator or their pool. Hexadecimal finds what covers that address, or else the addresses that begin so.
function matchText(history, query) {
  const { recording, blocks, spans } = history, text = query.toLowerCase();
  const has = name => name.toLowerCase().includes(text);
  recording.frameTexts ??= Array.from({ length: recording.frames.length }, (_, f) => {
    const { name, brief, where } = recording.frame(f);
    return `${name} (${where})\n${brief}`.toLowerCase();
  });
  const texts = recording.texts.map(has), frames = recording.frameTexts.map(frame => frame.includes(text));
  const stacks = Array.from({ length: recording.stacks.length }, (_, s) => recording.framesOf(s).some(f => frames[f]));
  const sites = recording.sites.name.map(name => texts[name] || has(shortSite(recording.texts[name])));
  const origins = recording.origins.stack.map((s, o) => stacks[s] || texts[recording.origins.label[o]] || sites[recording.origins.site[o]]);
  const lists = history.registrations.map(names => names.some(has));
  const at = addressTest(history, text);
  return having(new Matches(history,
    b => origins[blocks.origin[b]] || at(blocks, b),
    s => lists[spans.registered[s]] || texts[spans.pool[s]] || at(spans, s),
  ), { frames });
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
