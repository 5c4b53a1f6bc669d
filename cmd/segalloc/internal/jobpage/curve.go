package jobpage

import (
	"fmt"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// The size of a curve's drawing, in its own units.
const (
	curveWidth  = 160
	curveHeight = 60
)

// curve is the most live memory in each of curveWidth equal parts of a trace, so that it loses no peak.
type curve []device.Size

// curvesOf returns a curve for each device that has a trace.
func curvesOf(snap *snapshot.Snapshot) map[int]curve {
	curves := map[int]curve{}
	for _, ordinal := range timeline.Devices(snap) {
		t := timeline.New(snap, ordinal)
		if !t.HasTrace() {
			continue
		}
		c := make(curve, curveWidth)
		for i := range c {
			first := i * len(t.Allocated) / curveWidth
			end := max((i+1)*len(t.Allocated)/curveWidth, first+1)
			c[i] = slices.Max(t.Allocated[first:end])
		}
		curves[ordinal] = c
	}
	return curves
}

// outline returns the SVG path around the area under the curve, on a scale from 0 to ceiling. It is empty for no curve.
func (c curve) outline(ceiling device.Size) string {
	if len(c) == 0 {
		return ""
	}
	var path strings.Builder
	fmt.Fprintf(&path, "M0 %d", curveHeight)
	last := curveHeight
	for x, bytes := range c {
		y := curveHeight - int(float64(bytes)/float64(max(ceiling, 1))*curveHeight+0.5)
		if y != last {
			fmt.Fprintf(&path, "H%dV%d", x, y)
		}
		last = y
	}
	fmt.Fprintf(&path, "H%dV%dZ", curveWidth, curveHeight)
	return path.String()
}
