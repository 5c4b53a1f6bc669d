// The segments and blocks at one moment.

// Blocks that are in no segment are drawn together if they are no further apart than this.
// Those that overlap are not: some logs number their blocks in place of addresses.
const LOOSE_GAP = 2 << 20;

// The blocks of a segment are those that start from its position up to its reach.
const holds = (segment, position) => segment.position <= position && position < segment.reach;

class Scene {
  constructor(history) {
    this.history = history;
    this.room = new Int32Array(history.places.length);
    this.latest = history.places.slice(); // for each address, the block that was found there last time
    this.before = new Float64Array(history.places.length); // the bytes of the live blocks before each
    this.moment = this.epoch = -1;
  }

  moveTo(m) {
    if (m === this.moment) return;
    this.moment = m;
    this.findBlocks(m);
    const { spanChanges } = this.history, epoch = firstWhere(0, spanChanges.length, i => spanChanges[i] > m);
    if (epoch !== this.epoch) this.mapped = this.findSegments(m);
    this.epoch = epoch;
    const loose = this.shareOut();
    this.segments = loose.length ? this.mapped.concat(loose) : this.mapped;
  }

  // findBlocks sets live to the blocks that are allocated or pending, by address. It looks once at each address.
  findBlocks(m) {
    const { places, blocks: { from, until, size } } = this.history, { room, latest, before } = this;
    let n = 0;
    for (let p = 0; p + 1 < places.length; p++) {
      let b = latest[p];
      if (from[b] > m || until[b] <= m) {
        let high = places[p + 1];
        for (b = places[p]; high - b > 1;) {
          const middle = (b + high) >>> 1;
          if (from[middle] <= m) b = middle;
          else high = middle;
        }
        latest[p] = b;
        if (from[b] > m || until[b] <= m) continue;
      }
      before[n + 1] = before[n] + size[b];
      room[n++] = b;
    }
    this.live = room.subarray(0, n);
  }

  // findSegments returns the spans that are mapped, with neighbouring pages joined.
  findSegments(m) {
    const { spans, registrations, recording: { texts } } = this.history, segments = [];
    for (let s = 0, last = null; s < spans.length; s++) {
      if (spans.from[s] > m || spans.until[s] <= m) continue;
      const position = spans.position[s], size = spans.size[s], flags = spans.flags[s], stream = texts[spans.stream[s]];
      if (last && last.flags & flags & EXPANDABLE && last.stream === stream && last.position + last.size === position) {
        last.size += size;
        last.reach += size;
        last.spans.push(s);
      } else {
        const pool = texts[spans.pool[s]], registered = registrations[spans.registered[s]];
        segments.push(last = { position, size, reach: position + size, flags, stream, pool, registered, spans: [s], loose: false, first: 0, end: 0, used: 0 });
      }
    }
    if (m >= this.history.heldFrom) this.findHolders(segments, m);
    return segments;
  }

  // findHolders gives each segment the communicators that held any part of it at a moment, in place of those of the snapshot.
  findHolders(segments, m) {
    const { held, recording: { texts } } = this.history, names = segments.map(() => new Set());
    for (let r = 0; r < held.length; r++) {
      if (held.from[r] > m || held.until[r] <= m) continue;
      const start = held.position[r], end = start + held.size[r];
      let s = firstWhere(0, segments.length, i => segments[i].reach > start);
      for (; s < segments.length && segments[s].position < end; s++) names[s].add(texts[held.holder[r]]);
    }
    segments.forEach((segment, s) => Object.assign(segment, { registered: [...names[s]].sort(), holdersKnown: true }));
  }

  // shareOut gives each segment its part of live, from first up to end, and returns stand-ins to hold the rest.
  shareOut() {
    const { live, before } = this, { position, size } = this.history.blocks, loose = [];
    let i = 0;
    const gatherUpTo = limit => {
      for (let run = null; i < live.length && position[live[i]] < limit; i++) {
        const b = live[i];
        const gap = run ? position[b] - run.position - run.size : -1;
        if (gap < 0 || gap > LOOSE_GAP) {
          loose.push(run = { position: position[b], size: 0, reach: 0, flags: 0, stream: '', pool: '', registered: [], spans: [], loose: true, first: i, end: i, used: 0 });
        }
        run.size = Math.max(run.size, position[b] + size[b] - run.position, 1);
        run.reach = position[b] + 1;
        run.end = i + 1;
        run.used += size[b];
      }
    };
    for (const segment of this.mapped) {
      gatherUpTo(segment.position);
      segment.first = i;
      segment.end = i = firstWhere(i, live.length, j => position[live[j]] >= segment.position + segment.size);
      segment.used = Math.min(before[i] - before[segment.first], segment.size);
    }
    gatherUpTo(Infinity);
    return loose;
  }

  segmentAt(position) {
    return this.segments.find(segment => holds(segment, position));
  }

  // pieceAt returns the block of a segment that is at a position, or the free range, whose block is -1.
  pieceAt(segment, at) {
    const { live } = this, { position, size } = this.history.blocks, limit = segment.position + segment.size;
    const next = firstWhere(segment.first, segment.end, i => position[live[i]] > at), b = live[next - 1];
    const start = next > segment.first ? position[b] + size[b] : segment.position;
    if (at < start) return { block: b, position: position[b], size: Math.min(start, limit) - position[b] };
    return { block: -1, position: start, size: (next < segment.end ? position[live[next]] : limit) - start };
  }

  largestFree(segment) {
    const { position, size } = this.history.blocks;
    let largest = 0, next = segment.position;
    for (const b of this.live.subarray(segment.first, segment.end)) {
      largest = Math.max(largest, position[b] - next);
      next = position[b] + size[b];
    }
    return Math.max(largest, segment.position + segment.size - next);
  }
}
