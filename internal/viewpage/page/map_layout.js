// Where the segments go in the map: by pool and stream, the largest first, in rows, at one scale.

const HEADING = 22;

// From the roomiest to the tightest. No segment is drawn narrower than `least`.
const DENSITIES = [
  { caption: 17, bar: 22, gap: 6, least: 40 },
  { caption: 15, bar: 18, gap: 5, least: 36 },
  { caption: 0, bar: 20, gap: 5, least: 20 },
  { caption: 0, bar: 13, gap: 4, least: 14 },
];

function groupSegments(segments) {
  const groups = new Map();
  let group, last;
  for (const segment of segments) {
    if (segment.pool !== last?.pool || segment.stream !== last.stream) {
      const name = segment.loose ? 'In no known segment' : `Pool ${segment.pool} · stream ${segment.stream}`;
      group = groups.get(name) ?? { name, segments: [], size: 0, rank: segment.loose ? 2 : segment.flags & PRIVATE ? 1 : 0 };
      groups.set(name, group);
    }
    group.segments.push(last = segment);
    group.size += segment.size;
  }
  const byAddress = s => s.flags & EXPANDABLE ? 1 : 0; // the runs of an expandable segment keep their order
  for (const each of groups.values()) {
    each.segments.sort((x, y) => byAddress(y) - byAddress(x) || (byAddress(x) ? 0 : y.size - x.size) || x.position - y.position);
  }
  return [...groups.values()].sort((x, y) => x.rank - y.rank || x.name.length - y.name.length || (x.name < y.name ? -1 : 1));
}

// flow lays the groups out with rowBytes to a row, and returns the height. If rows is given, it is filled.
function flow(groups, width, density, stripes, rowBytes, rows) {
  const { caption, bar, gap, least } = density, height = caption + bar + stripes + gap;
  let y = 0;
  for (const group of groups) {
    rows?.push({ y, height: HEADING, group, boxes: [] });
    y += HEADING;
    let x = Infinity;
    for (const segment of group.segments) {
      const wide = clamp(segment.size / rowBytes * (width + gap) - gap, least, width);
      if (x + wide > width + 0.01) {
        rows?.push({ y, height, boxes: [] });
        x = 0;
        y += height;
      }
      rows?.at(-1).boxes.push({ segment, left: x / width, width: wide / width, top: y - height + caption });
      x += wide + gap;
    }
  }
  return y + 4;
}

// layOut chooses the roomiest density and the largest scale at which everything fits. Failing that, the map scrolls.
// A box's left and width are shares of the map's width.
function layOut(segments, width, height, stripes) {
  const groups = groupSegments(segments);
  const largest = segments.reduce((most, s) => Math.max(most, s.size), 1), total = segments.reduce((sum, s) => sum + s.size, 1);
  // What the least width adds to small segments must not be much of the picture.
  const distorts = (least, rowBytes) =>
    segments.reduce((added, s) => added + Math.max(least - s.size / rowBytes * width, 0), 0) > total / rowBytes * width / 3;
  let density, rowBytes;
  choose: for (density of DENSITIES) {
    rowBytes = largest;
    // A row is a whole number of the largest segment, so that those fill it.
    for (let n = 1; !distorts(density.least, n * largest); n = Math.ceil(n * 1.2)) {
      if (flow(groups, width, density, stripes, rowBytes = n * largest) <= height || !segments.length) break choose;
    }
  }
  const rows = [];
  // Groups may be too many to fit at any scale. Scrolling a little further is then better than shrinking.
  if (flow(groups, width, density, stripes, rowBytes) > height &&
    !distorts(DENSITIES[1].least, largest) && flow(groups, width, DENSITIES[1], stripes, largest) < 2 * height) {
    [density, rowBytes] = [DENSITIES[1], largest];
  }
  const extent = flow(groups, width, density, stripes, rowBytes, rows);
  // Spare height goes to the bars.
  const spare = Math.floor(Math.min((height - extent) / (rows.length - groups.length), 16));
  if (spare > 0) density = { ...density, bar: density.bar + spare };
  rows.length = 0;
  const layout = { rows, density, height: flow(groups, width, density, stripes, rowBytes, rows) };
  // And spare width to all alike.
  const boxes = rows.flatMap(row => row.boxes), widest = boxes.reduce((most, box) => Math.max(most, box.left + box.width), 0);
  for (const box of boxes) box.left /= widest, box.width /= widest;
  return layout;
}
