// Scrolling the page so that the result of an action can be seen.

const pageScrolls = () => document.documentElement.scrollHeight > innerHeight;

// bringIntoSight scrolls as little as it can for one of the panels with these ids to be seen whole.
function bringIntoSight(app, ids) {
  const details = byId('details'), stacked = getComputedStyle(details.parentElement).display === 'contents';
  const covering = getComputedStyle(details).position === 'sticky' ? details.offsetHeight + 6 : 0;
  const top = byId('header').offsetHeight, bottom = innerHeight - covering - 6;
  const distance = box => box.top < top ? box.top - top : clamp(box.bottom - bottom, 0, box.top - top);
  const boxOf = id => {
    if (!stacked) return byId('panels').getBoundingClientRect(); // side by side, they fit in the window together
    if (id === 'details') return selectionBox(app); // that panel is at the foot of the window, and must not hide what was clicked
    // The map follows the chart and the list, so it is shown with them if there is room.
    const box = byId(id).getBoundingClientRect(), map = byId('space').getBoundingClientRect();
    const both = { top: Math.min(box.top, map.top), bottom: Math.max(box.bottom, map.bottom) };
    return both.bottom - both.top <= bottom - top ? both : box;
  };
  const distances = ids.map(id => distance(boxOf(id)));
  scrollBy(0, distances.reduce((least, each) => Math.abs(each) < Math.abs(least) ? each : least));
}

// selectionBox returns the top and bottom, in the window, of the selection in the map, or else of the chart's panel.
function selectionBox({ map, selection }) {
  const place = map.selectedPlace();
  if (!place) return byId(selection ? 'time' : 'space').getBoundingClientRect();
  const top = map.canvas.getBoundingClientRect().top + place.top - map.box.scrollTop;
  return { top, bottom: top + map.layout.density.bar + 8 };
}
