// Who holds the memory at the moment, by site. It is also the key to the colours.

const MOST_HOLDERS = 30;

function showHolders(app) {
  const { history, recording, moment, scene: { live } } = app, { site, size, freed } = history.blocks;
  const bytes = new Float64Array(recording.sites.length), counts = new Int32Array(recording.sites.length), sites = [];
  let total = 0;
  for (let i = 0; i < live.length; i++) {
    const b = live[i];
    if (moment >= freed[b]) continue;
    if (counts[site[b]]++ === 0) sites.push(site[b]);
    bytes[site[b]] += size[b];
    total++;
  }
  sites.sort((x, y) => bytes[y] - bytes[x] || x - y);

  const row = s => {
    const colour = SITE_COLOURS[history.siteColour[s]], name = recording.siteName(s), chosen = app.matches?.site === s;
    const made = button('.holder-row', () => app.highlightSite(chosen ? null : s),
      swatch(colour), element('span.grow', shortSite(name)), element('span.faint', `×${formatNumber(counts[s])}`),
      element('b', formatSize(bytes[s])), meter(bytes[s] / bytes[sites[0]], colour));
    setPressed(made, chosen);
    return having(made, { title: name, value: s });
  };
  const focused = byId('holder-list').querySelector(':focus')?.value, rest = sites.slice(MOST_HOLDERS);
  byId('holder-count').textContent = formatCount(total, 'live block');
  fill(byId('holder-list'), sites.slice(0, MOST_HOLDERS).map(row),
    rest.length > 0 && element('p.faint', `${formatSize(rest.reduce((sum, s) => sum + bytes[s], 0))} more at ${formatCount(rest.length, 'other site')}`),
    !sites.length && element('p.faint', 'Nothing is allocated at this moment.'));
  if (focused) byId('holder-list').querySelector(`[value="${focused}"]`)?.focus({ preventScroll: true });
}
