// Bytes over time, in forms that answer for a range of moments without walking it.

// A Series has a value for each moment, and pyramids of where its extremes are.
class Series {
  // each calls its argument with (from, until, bytes) for everything that counts.
  constructor(moments, each) {
    const values = new Float64Array(moments + 1);
    each((from, until, bytes) => {
      values[from] += bytes;
      values[until] -= bytes;
    });
    for (let m = 1; m < moments; m++) values[m] += values[m - 1];
    this.values = values.subarray(0, moments);
    this.pyramids = new Map();
  }

  // Level k has, for each run of 8^(k+1) moments, the one whose value times sign is greatest.
  pyramid(sign) {
    if (this.pyramids.has(sign)) return this.pyramids.get(sign);
    const { values } = this, levels = [];
    for (let below = null, n = values.length >> 3; n > 0; n >>= 3) {
      const level = new Int32Array(n);
      for (let i = 0; i < n; i++) {
        let best = below ? below[8 * i] : 8 * i;
        for (let j = 8 * i + 1; j < 8 * i + 8; j++) {
          const m = below ? below[j] : j;
          if (sign * values[m] > sign * values[best]) best = m;
        }
        level[i] = best;
      }
      levels.push(below = level);
    }
    this.pyramids.set(sign, levels);
    return levels;
  }

  // extreme returns the first moment, from first to last, with the most (sign 1) or the least (sign -1).
  extreme(first, last, sign) {
    const { values } = this, levels = this.pyramid(sign);
    let best = first;
    for (let at = first + 1; at <= last;) {
      let k = 0, run = 1;
      while (k < levels.length && (at & (8 * run - 1)) === 0 && at + 8 * run <= last + 1) k++, run *= 8;
      const m = k ? levels[k - 1][at / run] : at;
      if (sign * values[m] > sign * values[best]) best = m;
      at += run;
    }
    return best;
  }

  most(first, last) {
    return this.values[this.extreme(first, last, 1)];
  }

  least(first, last) {
    return this.values[this.extreme(first, last, -1)];
  }
}

const CHECKPOINT = 32;

// Layers splits the live bytes by colour. It keeps the split at every CHECKPOINT moments, and the changes between.
class Layers {
  constructor(moments, blocks, count) {
    const { from, freed, size, colour } = blocks, n = blocks.length;
    // The changes at moment m are from starts[m] up to starts[m+1]: b if block b comes, and ~b if it goes.
    const starts = new Int32Array(moments + 3), changes = new Int32Array(2 * n);
    for (let b = 0; b < n; b++) starts[from[b] + 2]++, starts[freed[b] + 2]++;
    for (let m = 1; m < starts.length; m++) starts[m] += starts[m - 1];
    for (let b = 0; b < n; b++) changes[starts[from[b] + 1]++] = b, changes[starts[freed[b] + 1]++] = ~b;
    Object.assign(this, { count, starts, changes, size, colour });

    const split = new Float64Array(count);
    this.checkpoints = new Float64Array(Math.ceil(moments / CHECKPOINT) * count);
    for (let m = 0; m < moments; m += CHECKPOINT) {
      this.advance(split, Math.max(m - CHECKPOINT + 1, 0), m);
      this.checkpoints.set(split, m / CHECKPOINT * count);
    }
  }

  advance(split, first, last) {
    const { changes, size, colour } = this;
    for (let i = this.starts[first], end = this.starts[last + 1]; i < end; i++) {
      const b = changes[i];
      if (b >= 0) split[colour[b]] += size[b];
      else split[colour[~b]] -= size[~b];
    }
  }

  // at fills split with the bytes of each colour at a moment.
  at(m, split = new Float64Array(this.count)) {
    const checkpoint = Math.floor(m / CHECKPOINT);
    for (let c = 0; c < this.count; c++) split[c] = this.checkpoints[checkpoint * this.count + c];
    this.advance(split, checkpoint * CHECKPOINT + 1, m);
    return split;
  }
}
