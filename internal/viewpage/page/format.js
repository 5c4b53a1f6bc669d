// Numbers in words.

const SIZE_UNITS = ['B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB', 'EiB'];
const GROUPED = new Intl.NumberFormat('en-US');

// formatSize writes bytes as the command does.
function formatSize(bytes) {
  let unit = 0;
  for (; Math.abs(bytes) >= 1024 && unit < SIZE_UNITS.length - 1; unit++) bytes /= 1024;
  return `${Number.isInteger(bytes) ? bytes : bytes.toFixed(2)} ${SIZE_UNITS[unit]}`;
}

const formatNumber = n => GROUPED.format(n);
const formatCount = (n, noun) => `${formatNumber(n)} ${noun}${n === 1 ? '' : 's'}`;

// formatMicros writes a time with enough digits to tell it from one that is a step away.
function formatMicros(micros, step = micros / 500) {
  const [unit, name] = micros >= 1e6 ? [1e6, 's'] : micros >= 1e3 ? [1e3, 'ms'] : [1, 'µs'];
  return `${(micros / unit).toFixed(clamp(Math.ceil(Math.log10(unit / Math.max(step, 1))), 0, 6))} ${name}`;
}

// shortSite drops the directories from "function (directory/file:line)".
function shortSite(name) {
  const open = name.lastIndexOf(' ('), slash = Math.max(name.lastIndexOf('/'), name.lastIndexOf('\\'));
  return open >= 0 && slash > open && name.endsWith(')') ? name.slice(0, open + 2) + name.slice(slash + 1) : name;
}

// unbroken keeps each size in a text on one line.
const unbroken = text => text.replace(/(\d) (?=[KMGT]iB)/g, '$1\u00a0');

const sentence = text => text.charAt(0).toUpperCase() + text.slice(1) + (text.endsWith('.') ? '' : '.');

// visible escapes control characters, and those that reorder or hide text.
function visible(text) {
  return text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, c => {
    const code = c.codePointAt(0), hex = code.toString(16);
    return { '\n': '\\n', '\r': '\\r', '\t': '\\t' }[c] ?? (code < 0x80 ? `\\x${hex.padStart(2, '0')}` : `\\u${hex.padStart(4, '0')}`);
  });
}

const clamp = (x, low, high) => Math.max(low, Math.min(x, high));

// firstWhere returns the first index from low up to high that passes a test, or high. Those after it must pass too.
function firstWhere(low, high, test) {
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (test(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}
