// The past and future of a segment.

// A SegmentLife follows the memory that a segment has at one moment. A whole segment is one span. A run of pages
// is several, and when a part of one is unmapped the rest goes on as a new span with the same `mapped`.
class SegmentLife {
  constructor(history, segment, moment) {
    const { spans } = history;
    Object.assign(this, { segment, moment, spans: new Set(segment.spans), firstSpan: segment.spans[0], until: 0 });
    for (const s of segment.spans) {
      for (const other of history.spansIn(spans.position[s], spans.size[s])) {
        if (spans.mapped[other] === spans.mapped[s] && !((spans.flags[other] ^ spans.flags[s]) & PAUSED)) this.spans.add(other);
      }
      if (spans.mapped[s] < spans.mapped[this.firstSpan]) this.firstSpan = s;
    }
    const changes = new Set();
    for (const s of this.spans) {
      changes.add(spans.mapped[s]).add(spans.until[s]);
      this.until = Math.max(this.until, spans.until[s]);
    }
    // Its first page was mapped at `from`, and its last was unmapped at `until`.
    this.from = spans.mapped[this.firstSpan];
    // The moments of the events that mapped or unmapped a part of it, in order.
    this.changes = [...changes].filter(m => m > 0 && m < history.now).sort((x, y) => x - y);
  }

  // isIn reports whether a segment of any moment has some of this memory.
  isIn(segment) {
    return segment.spans.some(s => this.spans.has(s));
  }
}
