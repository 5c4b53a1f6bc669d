// The snapshot, as pack.go wrote it: a JSON header and columns of varints, gzipped.

async function unpack(base64) {
  const text = atob(base64), zipped = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) zipped[i] = text.charCodeAt(i);
  const unzip = new DecompressionStream('gzip'), writer = unzip.writable.getWriter();
  const [buffer] = await Promise.all([new Response(unzip.readable).arrayBuffer(), writer.write(zipped), writer.close()]);
  const length = new DataView(buffer).getUint32(0, true);
  const json = new TextDecoder().decode(new Uint8Array(buffer, 4, length));
  // Every string of the snapshot's comes through here.
  const header = JSON.parse(json, (_, value) => typeof value === 'string' ? visible(value) : value);
  return new Recording(header, new Uint8Array(buffer, 4 + length));
}

function readColumn(bytes, { offset, length, steps }, Kind) {
  const values = new Kind(length);
  for (let i = 0, last = 0; i < length; i++) {
    let byte = bytes[offset++], value = (byte & 127) >> 1;
    const negative = byte & 1;
    for (let weight = 64; byte > 127; weight *= 128) {
      byte = bytes[offset++];
      value += (byte & 127) * weight;
    }
    if (negative) value = -value - 1;
    values[i] = steps ? last += value : value;
  }
  return values;
}

// The columns whose values need more than 32 bits.
const WIDE_COLUMNS = new Set(['position', 'size', 'slack', 'free', 'micros', 'line', 'allocated', 'reserved']);

// A Recording has what the devices share: texts, frames, stacks, origins and sites.
class Recording {
  constructor(header, bytes) {
    Object.assign(this, header, { bytes });
    for (const name of ['frames', 'calls', 'stacks', 'origins', 'sites']) this[name] = this.table(header[name]);
  }

  table(columns) {
    const table = {};
    for (const [name, column] of Object.entries(columns)) {
      table[name] = readColumn(this.bytes, column, WIDE_COLUMNS.has(name) ? Float64Array : Int32Array);
      table.length = column.length;
    }
    return table;
  }

  // framesOf returns the numbers of a stack's frames, innermost first.
  framesOf(stack) {
    return this.calls.frame.subarray(stack ? this.stacks.end[stack - 1] : 0, this.stacks.end[stack]);
  }

  frame(f) {
    const { name, brief, file, line } = this.frames;
    return { name: this.texts[name[f]], brief: this.texts[brief[f]], where: this.texts[file[f]] + (line[f] > 0 ? `:${line[f]}` : '') };
  }

  // userFrame returns the frame of a stack that is the user's, in words, or ''.
  userFrame(stack) {
    if (this.stacks.user[stack] < 0) return '';
    return shortSite(this.frame(this.framesOf(stack)[this.stacks.user[stack]]).brief);
  }

  siteName(site) {
    return this.texts[this.sites.name[site]];
  }
}
