// The segment map. Only the rows in view are drawn, and of blocks that share a pixel only one.

const MAP_MARGIN = 12, STRIPE = 3, MOST_STRIPES = 4, LEAST_BLOCK = 2;

class SegmentMap extends Surface {
  constructor(app) {
    super(byId('map'), byId('map-box'));
    this.app = app;
    this.view = new Viewport(0, 1, 1e-10);
    this.hovered = null;
  }

  open(history) {
    this.history = history;
    this.view.fit();
    this.box.scrollTop = 0;
  }

  get plotWidth() {
    return Math.max(this.box.clientWidth - 2 * MAP_MARGIN, 1);
  }

  // arrange lays the segments out, if they or the room have changed.
  arrange() {
    const { segments } = this.app.scene, { plotWidth, box: { clientHeight } } = this, key = [segments, plotWidth, clientHeight];
    this.scale = plotWidth / this.view.span;
    if (this.key?.every((part, i) => part === key[i])) return;
    this.key = key;
    const stripes = Math.min(this.history.communicators.length, MOST_STRIPES);
    this.layout = layOut(segments, plotWidth, clientHeight, stripes * STRIPE);
    byId('map-extent').style.height = `${Math.max(this.layout.height - clientHeight, 0)}px`;
  }

  get scrolls() {
    return this.layout.height > this.height;
  }

  // place returns how far across the whole map a position in a box is, and x where that is on the screen.
  place(box, position) {
    return box.left + (position - box.segment.position) / (box.segment.size || 1) * box.width;
  }

  x(box, position) {
    return MAP_MARGIN + (this.place(box, position) - this.view.start) * this.scale;
  }

  positionAt(box, x) {
    return box.segment.position + ((x - MAP_MARGIN) / this.scale + this.view.start - box.left) / box.width * box.segment.size;
  }

  boxOf(position) {
    this.arrange();
    const segment = this.app.scene.segmentAt(position);
    for (const row of this.layout.rows) for (const box of row.boxes) if (box.segment === segment) return box;
    return null;
  }

  // selectedPlace returns where the selection is in the whole map, as place gives it and in pixels from the top, or null.
  selectedPlace() {
    const range = this.app.selectedRange(), box = range && this.boxOf(range.position);
    return box ? { left: this.place(box, range.position), top: box.top } : null;
  }

  // hit returns what is at a point: a segment, and a piece of it unless the point is on its caption.
  hit({ x, y }) {
    this.arrange();
    const { rows, density } = this.layout, { scene } = this.app;
    y += this.box.scrollTop;
    const row = rows[firstWhere(0, rows.length, i => rows[i].y + rows[i].height > y)];
    const box = row?.boxes.find(b => this.x(b, b.segment.position) <= x && x < this.x(b, b.segment.position + b.segment.size));
    if (!box) return null;
    const { segment } = box, pieceAt = at => scene.pieceAt(segment, clamp(this.positionAt(box, at), segment.position, segment.position + segment.size - 1));
    if (y < box.top || y > box.top + density.bar) return { box, segment };
    let piece = pieceAt(x);
    if (piece.block < 0) { // a block beside it may be drawn wider than it is
      const { position, size } = piece, thin = p => p.block >= 0 && this.x(box, p.position + p.size) - this.x(box, p.position) < 4;
      const beside = [position, position + size].filter(edge => Math.abs(this.x(box, edge) - x) <= 3)
        .map(edge => edge === position ? edge - 1 : edge).filter(at => at >= segment.position && at < segment.position + segment.size);
      piece = beside.map(at => scene.pieceAt(segment, at)).find(thin) ?? piece;
    }
    return { box, segment, piece };
  }

  // reveal brings a range into view. It zooms if asked to, or if the range is too small to see.
  reveal(position, size, zoom) {
    const box = this.boxOf(position);
    if (!box) return;
    const { view, box: scroller } = this, start = this.place(box, position), width = this.place(box, position + size) - start;
    if (zoom) view.centre(start + width / 2, width * 2);
    else if (width * this.scale < 3) view.centre(start + width / 2, width * this.plotWidth / 24);
    else if (width > view.span) view.centre(start + width / 2, width * 4);
    else if (start < view.start || start + width > view.end) view.centre(start + width / 2);
    if (box.top - 16 < scroller.scrollTop || box.top + this.layout.density.bar > scroller.scrollTop + scroller.clientHeight) {
      scroller.scrollTop = box.top - scroller.clientHeight / 2;
    }
  }

  draw() {
    const { app, pen } = this;
    this.begin(app.theme);
    this.arrange();
    const { rows } = this.layout, scroll = this.box.scrollTop, { theme } = this, shown = [];
    if (!rows.length) this.text('Nothing is reserved at this moment.', theme.faint, this.width / 2, this.height / 2, { align: 0.5 });
    pen.translate(0, -this.snap(scroll));
    for (let i = firstWhere(0, rows.length, j => rows[j].y + rows[j].height > scroll); i < rows.length && rows[i].y < scroll + this.height; i++) {
      if (rows[i].group) this.drawHeading(rows[i]);
      for (const box of rows[i].boxes) {
        const [x, end] = this.edges(box, box.segment.position, box.segment.size);
        if (end > 0 && x < this.width) shown.push({ box, x, width: end - x });
      }
    }
    for (const each of shown) this.drawSegment(each);
    this.drawBlocks(shown);
    for (const each of shown) this.drawOutlines(each);
    if (this.view.zoomed) this.pill(theme.accent, MAP_MARGIN + this.view.start * (this.plotWidth - 8), scroll + this.height - 5, 8 + this.view.span * (this.plotWidth - 8), 3);
  }

  // edges returns where a range starts and ends on the screen, or just off it.
  edges(box, position, size) {
    const { segment } = box, end = Math.min(position + size, segment.position + segment.size);
    return [clamp(this.x(box, position), -8, this.width + 8), clamp(this.x(box, end), -8, this.width + 8)];
  }

  drawHeading({ group, y }) {
    const { theme } = this, used = group.segments.reduce((sum, s) => sum + s.used, 0);
    const width = this.text(group.name, theme.text, MAP_MARGIN, y + 11, { bold: true, room: this.plotWidth * 0.6 });
    const facts = group.segments[0].loose ? formatSize(used) :
      `${formatCount(group.segments.length, 'segment')} · ${formatSize(group.size)} · ${formatSize(group.size - used)} free`;
    this.text(facts, theme.faint, MAP_MARGIN + width + 10, y + 11, { room: this.plotWidth - width - 10 });
  }

  drawSegment({ box: { segment, top }, x, width }) {
    const { theme, history } = this, { bar, caption } = this.layout.density;
    this.rect(theme.edge, x - 1, top - 1, width + 2, bar + 2);
    this.rect(segment.flags & PAUSED || segment.loose ? theme.card : theme.free, x, top, width, bar);
    segment.registered.slice(0, MOST_STRIPES).forEach((name, i) => {
      this.rect(history.holderColours.get(name), x, top + bar + 2 + i * STRIPE, width, STRIPE - 1);
    });
    if (history.registrationIsLost(segment)) for (let at = x; at < x + width - 2; at += 8) this.rect(theme.edge, at, top + bar + 2, 3, STRIPE - 1);
    if (!caption) return;
    let at = Math.max(x, 2);
    const write = (text, fill, whole = true) => {
      const taken = this.text(text, fill, at, top - 9, { room: x + width + 3 - at, whole });
      at += taken && taken + 8;
    };
    write(formatSize(segment.size), theme.soft);
    for (const state of segmentStates(history, segment)) write(state, theme.accent);
    if (segment.registered.length && width > 90) write(segment.registered.join(', '), theme.soft, false);
    if (width > 200) write(history.address(segment.position), theme.faint);
  }

  // eachBlock calls draw(block, x, width) for those of list, from first up to end, that show in a box.
  eachBlock(box, list, first, end, draw) {
    const { position, size } = this.history.blocks, limit = Math.min(this.x(box, box.segment.position + box.segment.size), this.width + 8);
    const origin = box.segment.position, left = this.x(box, origin), scale = box.width * this.scale / box.segment.size;
    const past = (low, x) => {
      const at = origin + (x - left) / scale, test = j => position[list[j]] + size[list[j]] > at;
      return low >= end || test(low) ? low : firstWhere(low, end, test);
    };
    for (let i = past(first, 0), drawn = -8; i < end;) {
      const b = list[i], start = left + (position[b] - origin) * scale;
      if (start >= limit) break;
      const x = Math.min(Math.max(start, drawn), limit - LEAST_BLOCK);
      drawn = Math.min(Math.max(start + size[b] * scale, x + LEAST_BLOCK), limit);
      draw(b, x, drawn - x);
      if (drawn >= limit) break;
      i = past(i + 1, drawn);
    }
  }

  drawBlocks(shown) {
    const { history, theme, pen, app: { scene: { live }, matches, moment } } = this, { blocks } = history, { bar } = this.layout.density;
    // Among dimmed blocks, the grey of the other sites would not stand out.
    const fills = [theme.dim, ...SITE_COLOURS.slice(0, OTHER_SITES), matches ? FOUND_COLOUR : SITE_COLOURS[OTHER_SITES]];
    const rects = fills.map(() => []), pending = [], named = [];
    const put = (box, dim) => (b, x, width) => {
      const left = this.snap(x), wide = this.snap(x + width) - left - (width >= 4 && blocks.position[b] + blocks.size[b] < box.segment.position + box.segment.size ? 1 : 0);
      rects[dim ? 0 : blocks.colour[b] + 1].push(left, box.top, wide);
      if (moment >= blocks.freed[b]) pending.push([left, box.top, wide]);
      else if (width > 42 && !dim) named.push([b, Math.max(x, 0), box.top, Math.min(x + width, this.width) - Math.max(x, 0)]);
    };
    const found = matches && this.liveMatches();
    for (const { box } of shown) {
      const { segment } = box, dim = matches && (matches.blockCount || !matches.hasSegment(segment));
      this.eachBlock(box, live, segment.first, segment.end, put(box, dim));
      if (!dim) continue;
      const from = at => firstWhere(0, found.length, i => blocks.position[found[i]] >= at);
      this.eachBlock(box, found, from(segment.position), from(segment.reach), put(box, false));
    }
    rects.forEach((all, k) => {
      pen.fillStyle = fills[k];
      for (let i = 0; i < all.length; i += 3) pen.fillRect(all[i], all[i + 1], all[i + 2], bar);
    });
    for (const [x, y, width] of pending) {
      pen.globalAlpha = 0.6;
      this.rect(theme.card, x, y, width, bar);
      pen.globalAlpha = 1;
      this.rect(this.hatch(), x, y, width, bar);
    }
    for (const [b, x, y, width] of named) {
      const taken = this.text(formatSize(blocks.size[b]), theme.ink, x + 5, y + bar / 2 + 0.5, { room: width - 8, whole: true, bold: true });
      if (taken && width - taken > 70 && history.isKnown(b)) this.text(history.siteOf(b), theme.ink, x + taken + 11, y + bar / 2 + 0.5, { room: width - taken - 16 });
    }
    for (const { box, width } of shown) if (width > 110 && !box.segment.loose) this.nameFreeRanges(box);
  }

  liveMatches() {
    const { scene: { live }, matches } = this.app;
    if (this.found?.live !== live || this.found.matches !== matches) this.found = { live, matches, list: live.filter(b => matches.blocks[b]) };
    return this.found.list;
  }

  // nameFreeRanges writes the size in those that are wide enough. It looks for them at intervals.
  nameFreeRanges(box) {
    const { segment } = box, [start, end] = this.edges(box, segment.position, segment.size);
    for (let x = start + 1; x < end; x += 70) {
      const piece = this.app.scene.pieceAt(segment, this.positionAt(box, x)), [from, to] = this.edges(box, piece.position, piece.size);
      if (piece.block < 0 && to - from > 70) {
        const y = box.top + this.layout.density.bar / 2 + 0.5;
        this.text(`${formatSize(piece.size)} free`, this.theme.faint, (from + to) / 2, y, { room: to - from - 8, align: 0.5, whole: true });
      }
      x = Math.max(x, to - 69);
    }
  }

  // drawOutlines marks the blocks that are blamed, what is found, what is under the pointer and what is selected.
  drawOutlines({ box }) {
    const { history, theme, hovered, app: { selection, matches, moment } } = this, { blocks } = history, { segment } = box;
    const ring = (fill, { position, size }, line, out) => {
      const [x, end] = this.edges(box, position, size);
      this.outline(fill, x - out, box.top - out, Math.max(end - x, LEAST_BLOCK) + 2 * out, this.layout.density.bar + 2 * out, line);
    };
    const rangeOf = b => ({ position: blocks.position[b], size: blocks.size[b] }), { blamed } = history;
    for (let i = firstWhere(0, blamed.length, j => blocks.position[blamed[j]] >= segment.position); holds(segment, blocks.position[blamed[i]]); i++) {
      if (history.isLive(blamed[i], moment)) ring(theme.bad, rangeOf(blamed[i]), 2, 1);
    }
    if (matches?.hasSegment(segment)) ring(theme.accent, segment, 1.5, 1);
    if (hovered?.segment === segment) ring(theme.soft, hovered.piece ?? segment, 1, 1);
    const b = selection?.block, range = b === undefined ? selection?.segment?.isIn(segment) && segment : history.isLive(b, moment) && rangeOf(b);
    if (range && holds(segment, range.position)) {
      ring(theme.text, range, 2, 3);
      ring(theme.card, range, 1, 1);
    }
  }
}

function segmentStates(history, { flags }) {
  return [[EXPANDABLE, history.ours ? 'pages' : 'expandable'], [PAUSED, 'paused'], [RELEASING, 'being released']].filter(([flag]) => flags & flag).map(([, name]) => name);
}
