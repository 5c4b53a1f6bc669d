// Making elements. Strings only ever become text nodes.

const byId = id => document.getElementById(id);

// element('p.note', children…) makes an element with classes. Children that are false, null or undefined are left out.
function element(kind, ...children) {
  const [tag, ...classes] = kind.split('.');
  const made = document.createElement(tag);
  made.classList.add(...classes);
  fill(made, ...children);
  return made;
}

function fill(parent, ...children) {
  const all = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) if (child) all.append(child);
  parent.replaceChildren(all);
}

const having = (made, properties) => Object.assign(made, properties);
const button = (kind, onclick, ...children) => having(element(`button${kind}`, ...children), { onclick });
const setPressed = (control, on) => control.setAttribute('aria-pressed', on);

function swatch(colour, kind = '') {
  const made = element(`i.swatch${kind}`);
  made.style.background = colour;
  return made;
}

function meter(share, colour = '') {
  const bar = element('i');
  bar.style.width = `${clamp(share, 0, 1) * 100}%`;
  bar.style.background = colour;
  return element('span.meter', bar);
}

function showTip(event, ...lines) {
  const tip = byId('tip');
  fill(tip, lines.filter(Boolean).map(line => element('div', line)));
  tip.hidden = false;
  const beside = (at, size, room) => Math.max(4, at + 16 + size > room ? at - 12 - size : at + 16);
  tip.style.transform = `translate(${beside(event.clientX, tip.offsetWidth, innerWidth)}px, ${beside(event.clientY, tip.offsetHeight, innerHeight)}px)`;
}

function hideTip() {
  byId('tip').hidden = true;
}

const prefersDark = matchMedia('(prefers-color-scheme: dark)');
const applyTheme = name => document.documentElement.dataset.theme = name ?? (prefersDark.matches ? 'dark' : 'light');
const isDark = () => document.documentElement.dataset.theme === 'dark';
applyTheme(null);
