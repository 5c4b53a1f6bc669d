// The overview of a job, which package jobpage has written. A click on a heading sorts its table.

function showJob() {
  const table = byId('files'), headings = [...table.tHead.rows[0].cells], rows = [...table.tBodies[0].rows];
  const sort = () => {
    const column = headings.findIndex(heading => `#sort=${heading.dataset.name}` === location.hash);
    const bytes = row => Number(row.cells[column]?.dataset.bytes ?? 0);
    table.tBodies[0].append(...rows.toSorted((x, y) => bytes(y) - bytes(x)));
    headings.forEach((heading, i) => heading.ariaSort = i === column ? 'descending' : null);
  };
  addEventListener('hashchange', sort);
  sort();
  document.title = `${byId('job').querySelector('h1').textContent} · segalloc`;
  prefersDark.onchange = () => applyTheme(null);
  byId('status').hidden = true;
  byId('job').hidden = false;
}
