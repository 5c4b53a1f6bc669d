// One device's past. As in package timeline, moment m is the state after m events, and `now` is the snapshot.

const SITE_COLOURS = ['#5b8def', '#2db5a3', '#f0a63c', '#a283e8', '#e57fb0', '#7cbb52', '#5cbdec', '#dc7f50', '#c4bd4a', '#b49bc8', '#98a3b8'];
const OTHER_SITES = SITE_COLOURS.length - 1;
const FOUND_COLOUR = '#86abff';
const HOLDER_COLOURS = ['#0ea371', '#d9480f', '#7048e8', '#1c7ed6', '#c2255c', '#b08900'];
// An annotation of this depth found no free lane, and may overlap others.
const NO_LANE = 32;
const SMALL = 1, EXPANDABLE = 2, PAUSED = 4, RELEASING = 8, PRIVATE = 16;

class DeviceHistory {
  constructor(recording, packed) {
    Object.assign(this, { failures: [], notes: [], banks: [], culprits: [] }, packed, { recording });
    for (const name of ['blocks', 'spans', 'held', 'events', 'others', 'ranges', 'totals']) this[name] = recording.table(packed[name]);
    this.ours = recording.source === 'segalloc';
    this.profiled = ['pytorch-profiler', 'pytorch-timeline'].includes(recording.source); // such a file has no streams or requested sizes
    this.limitBelow = this.explanation?.limit_below_bytes ?? 0;
    this.timed = this.events.micros.at(-1) > 0;
    this.communicators = [...new Set([...this.registrations.flat(), ...Array.from(this.held.holder, name => this.recording.texts[name])])].sort();
    this.holderColours = new Map(this.communicators.map((name, i) => [name, HOLDER_COLOURS[i % HOLDER_COLOURS.length]]));
    this.blame = new Map(); // the first finding that names each block
    this.culprits.forEach((named, f) => named?.forEach(b => {
      if (b >= 0 && !this.blame.has(b)) this.blame.set(b, this.explanation.findings[f]);
    }));
    this.blamed = Int32Array.from(this.blame.keys()).sort();
    this.indexBlocks();
    this.indexSpans();
    this.sum();
    this.chooseColours();
    this.layers = new Layers(this.now + 1, this.blocks, SITE_COLOURS.length);
  }

  indexBlocks() {
    const { blocks } = this, { from, held, waited, position, origin } = blocks, n = blocks.length;
    const freed = blocks.freed = new Int32Array(n), until = blocks.until = new Int32Array(n), site = blocks.site = new Int32Array(n);
    const subject = this.subject = new Int32Array(this.now + 2).fill(-1); // the block of the event that leads to each moment
    const places = [], sites = this.recording.origins.site;
    for (let b = 0; b < n; b++) {
      freed[b] = from[b] + held[b];
      until[b] = freed[b] + waited[b];
      site[b] = sites[origin[b]];
      subject[from[b]] = subject[freed[b]] = subject[until[b]] = b;
      if (b === 0 || position[b] !== position[b - 1]) places.push(b);
    }
    places.push(n);
    this.places = Int32Array.from(places); // the first block at each address
  }

  indexSpans() {
    const { spans } = this;
    let reach = 0;
    // The furthest end of each span and of those before it.
    spans.reach = spans.position.map((position, s) => reach = Math.max(reach, position + spans.size[s]));
  }

  // spansIn returns the spans, of any time, that have a part of a range.
  spansIn(position, size) {
    const { spans } = this, found = [];
    for (let s = firstWhere(0, spans.length, i => spans.reach[i] > position); spans.position[s] < position + size; s++) {
      if (spans.position[s] + spans.size[s] > position) found.push(s);
    }
    return found;
  }

  sum() {
    const { blocks, spans } = this;
    const ofBlocks = end => new Series(this.now + 1, add => {
      for (let b = 0; b < blocks.length; b++) add(blocks.from[b], end(b), blocks.size[b]);
    });
    this.allocated = ofBlocks(b => blocks.freed[b]);
    this.active = ofBlocks(b => blocks.until[b]);
    // Every free is pending until the next event. The chart shows those that wait longer.
    this.lingering = ofBlocks(b => blocks.waited[b] > 1 || blocks.until[b] > this.now ? blocks.until[b] : blocks.freed[b]);
    this.reserved = new Series(this.now + 1, add => {
      for (let s = 0; s < spans.length; s++) if (!(spans.flags[s] & PAUSED)) add(spans.from[s], spans.until[s], spans.size[s]);
    });
    this.followTotals();
    this.hasReserved = spans.length > 0 || this.totals.reserved.some(bytes => bytes > 0);
    this.spanChanges = Int32Array.from([...spans.from, ...spans.until, ...this.held.from, ...this.held.until, this.heldFrom]).sort();
  }

  // followTotals puts the allocator's own count, where the file has one, in place of the sums of the blocks.
  followTotals() {
    const { totals } = this;
    this.unseen = totals.allocated.map((bytes, m) => bytes - this.allocated.values[m]); // the live bytes that are in no recorded block
    for (let m = 0; m < totals.length; m++) {
      for (const series of [this.allocated, this.active, this.lingering]) series.values[m] += this.unseen[m];
      this.reserved.values[m] = totals.reserved[m];
    }
  }

  // splitAt fills split with the live bytes of each colour at a moment.
  splitAt(m, split) {
    split = this.layers.at(m, split);
    split[OTHER_SITES] += Math.max(this.unseen[m] ?? 0, 0);
    return split;
  }

  // The sites that hold most on average, at the peak and at the end get a colour each.
  chooseColours() {
    const { blocks } = this, { site, size, from, freed, held } = blocks, sites = this.recording.sites.length;
    const weight = new Float64Array(sites), area = new Float64Array(sites), bytes = new Float64Array(sites);
    const last = this.failures.at(-1) ?? this.now;
    for (let b = 0; b < blocks.length; b++) {
      const share = held[b] / (this.now + 1) + (from[b] <= this.peak && this.peak < freed[b]) + (from[b] <= last && last < freed[b]);
      weight[site[b]] += size[b] * share;
      area[site[b]] += size[b] * held[b];
      bytes[site[b]] += size[b];
    }
    const main = [...weight.keys()].filter(s => weight[s] > 0).sort((x, y) => weight[y] - weight[x]).slice(0, OTHER_SITES);
    // The longest-lived lie lowest in the chart. Those too slight to see there come last.
    const heaviest = weight[main[0]], life = s => weight[s] < heaviest / 30 ? 0 : area[s] / bytes[s];
    this.mainSites = main.sort((x, y) => life(y) - life(x));
    this.siteColour = new Uint8Array(sites).fill(OTHER_SITES);
    main.forEach((s, c) => this.siteColour[s] = c);
    blocks.colour = new Uint8Array(blocks.length);
    for (let b = 0; b < blocks.length; b++) blocks.colour[b] = this.siteColour[site[b]];
  }

  colourOf(block) {
    return SITE_COLOURS[this.blocks.colour[block]];
  }

  siteOf(block) {
    return shortSite(this.recording.siteName(this.blocks.site[block]));
  }

  // isKnown reports whether a block has a stack or a label.
  isKnown(block) {
    const { stack, label } = this.recording.origins, origin = this.blocks.origin[block];
    return stack[origin] > 0 || label[origin] > 0;
  }

  // traceHasStacks reports whether the events have stacks. Blocks that are live in the snapshot may have theirs from there.
  get traceHasStacks() {
    const { blocks, recording: { origins } } = this;
    return this.stacksInTrace ??= this.others.stack.some(stack => stack > 0) ||
      blocks.origin.some((origin, b) => origins.stack[origin] > 0 && blocks.until[b] <= this.now);
  }

  // registrationIsLost reports whether a segment may have had communicators that the snapshot does not know of.
  registrationIsLost(segment) {
    return this.communicators.length > 0 && !segment.loose && !segment.holdersKnown && segment.spans.every(s => this.spans.until[s] <= this.now);
  }

  isLive(block, m) {
    return this.blocks.from[block] <= m && m < this.blocks.until[block];
  }

  address(position) {
    const bank = this.banks[Math.max(firstWhere(0, this.banks.length, i => this.banks[i].position > position) - 1, 0)];
    return `0x${(BigInt(bank.base) + BigInt(position - bank.position)).toString(16)}`;
  }

  // position is the reverse of address, for a BigInt. It is -1 for an address that is in no bank.
  position(address) {
    const next = firstWhere(0, this.banks.length, i => BigInt(this.banks[i].base) > address);
    if (next === 0) return -1;
    const position = this.banks[next - 1].position + Number(address - BigInt(this.banks[next - 1].base));
    return position < (this.banks[next]?.position ?? Infinity) ? position : -1;
  }

  // micros returns the time of a moment, from the first event.
  micros(m) {
    return this.events.micros[clamp(m, 1, this.events.length) - 1] ?? 0;
  }

  // other returns an event that is not of a block, or null.
  other(event) {
    const { others } = this, { texts } = this.recording;
    const i = firstWhere(0, others.length, j => others.event[j] >= event);
    if (others.event[i] !== event) return null;
    return { size: others.size[i], free: others.free[i], stream: texts[others.stream[i]], stack: others.stack[i], label: texts[others.label[i]] };
  }

  action(event) {
    return this.recording.texts[this.events.action[event]];
  }

  // failureAt returns the event that leads to a moment if it is a failure, and else -1.
  failureAt(m) {
    return this.action(m - 1) === 'oom' ? m - 1 : -1;
  }

  // rangesAt returns the names of the annotations that a moment is in, outermost first.
  rangesAt(m) {
    const { depth, from, until, name, length } = this.ranges, names = [];
    for (let d = 0; d <= Math.min(depth.at(-1), NO_LANE - 1); d++) {
      const i = firstWhere(0, length, j => depth[j] > d || depth[j] === d && until[j] > m);
      if (depth[i] === d && from[i] <= m) names.push(this.recording.texts[name[i]]);
    }
    return names;
  }

  rangeName(range) {
    return this.recording.texts[this.ranges.name[range]];
  }

  // rangePeak returns the moment of an annotation with the most live memory.
  rangePeak(range) {
    return this.allocated.extreme(this.ranges.from[range], this.ranges.until[range] - 1, 1);
  }

  momentName(m) {
    if (m === this.now) return 'The snapshot';
    if (m === 0) return 'Before the first event';
    return `Event ${formatNumber(m)}${this.timed ? ` · ${formatMicros(this.micros(m))}` : ''}`;
  }

  // describe says what the event that leads to a moment did.
  describe(m) {
    if (m === 0) return 'What was there when the trace began';
    if (m === this.now) return 'The state when the file was written';
    const action = this.action(m - 1), other = this.other(m - 1), b = this.subject[m];
    if (other) {
      const size = formatSize(other.size), site = this.recording.userFrame(other.stack);
      const what = {
        oom: `Out of memory: a request for ${size} failed, with ${formatSize(other.free)} free on the device`,
        segment_alloc: `Reserved a segment of ${size} on stream ${other.stream}`,
        segment_free: `Released a segment of ${size}`,
        segment_map: this.ours ? `A page of ${size} came into use on stream ${other.stream}` : `Mapped ${size} into an expandable segment`,
        segment_unmap: this.ours ? `A page of ${size} left its address, for another or for the device` : `Unmapped ${size} of an expandable segment`,
        snapshot: 'A snapshot was taken',
        annotate: `A note: ${other.label}`,
      }[action] ?? `An action that is not known: ${other.label}`;
      return site ? `${what} · ${site}` : what;
    }
    if (b < 0) return `${action} of a block that the trace does not have`;
    const what = { alloc: 'Allocated', free_requested: 'Freed', free_completed: 'Returned to the cache:' }[action];
    return `${what} ${formatSize(this.blocks.size[b])} at ${this.address(this.blocks.position[b])}${this.isKnown(b) ? ` · ${this.siteOf(b)}` : ''}`;
  }
}
