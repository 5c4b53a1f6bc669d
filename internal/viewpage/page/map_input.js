// The pointer in the map.

function listenToMap(app, map) {
  const changed = () => app.redraw('map');

  function tip({ segment, piece }, event) {
    const { history } = app, b = piece?.block;
    const about = segment.loose ? 'In no known segment' :
      `Segment of ${formatSize(segment.size)} at ${history.address(segment.position)}, ${formatSize(segment.size - segment.used)} free`;
    showTip(event,
      b >= 0 && [swatch(history.colourOf(b)), element('b', formatSize(history.blocks.size[b])), app.moment >= history.blocks.freed[b] && ', pending free'],
      b >= 0 && history.siteOf(b),
      b < 0 && element('b', `${formatSize(piece.size)} ${segment.loose ? 'between blocks' : 'free'}`),
      element(piece ? 'span.faint' : 'b', about),
      segment.registered.length > 0 && element('span.faint', `Registered with ${segment.registered.join(', ')}${asOfSnapshot(app)}`));
  }

  map.box.onscroll = changed;
  map.listen({
    press(from) {
      let last = from, moved = false;
      return {
        move(point) {
          if (!(moved ||= Math.hypot(point.x - from.x, point.y - from.y) > 4)) return;
          map.view.pan((last.x - point.x) / map.plotWidth);
          map.box.scrollTop += last.y - point.y;
          last = point;
          changed();
        },
        release() {
          if (moved) return;
          const hit = map.hit(from);
          app.select(hit?.piece?.block >= 0 ? { block: hit.piece.block } : hit && !hit.segment.loose ? { segment: new SegmentLife(app.history, hit.segment, app.moment) } : null);
          app.showResult('details');
        },
      };
    },
    hover(point, event) {
      map.hovered = point && map.hit(point);
      map.canvas.style.cursor = map.hovered ? 'pointer' : '';
      if (map.hovered) tip(map.hovered, event);
      else hideTip();
      changed();
    },
    wheel(point, { pan, factor }) {
      if (factor) map.view.zoom(factor, (point.x - MAP_MARGIN) / map.plotWidth);
      else map.view.pan(pan / map.plotWidth);
      changed();
    },
    doubleClick(point) {
      const hit = map.hit(point), range = hit?.piece?.block >= 0 ? hit.piece : hit?.segment;
      if (range) map.reveal(range.position, range.size, true);
      else map.view.fit();
      changed();
    },
  });
}

// Where the trace has not recorded the registrations, there are only those of the moment when the snapshot was taken.
const asOfSnapshot = app => app.moment < Math.min(app.history.now, app.history.heldFrom) && app.history.events.length ? ' (as of the snapshot)' : '';
