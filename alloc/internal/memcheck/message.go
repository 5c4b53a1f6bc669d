package memcheck

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// mostLeakSites bounds the places of allocation that a message shows.
const mostLeakSites = 20

// Leaks adds up the blocks that were never freed, by label and place of allocation. The zero Leaks is empty.
type Leaks struct {
	total leakSite
	sites []*leakSite
	known map[string]*leakSite
}

type leakSite struct {
	label  string
	frames []trace.Frame
	blocks int
	bytes  device.Size
}

// Add counts a block.
func (l *Leaks) Add(size device.Size, label string, frames []trace.Frame) {
	if l.known == nil {
		l.known = map[string]*leakSite{}
	}
	key := fmt.Sprint(label, frames)
	if l.known[key] == nil {
		l.known[key] = &leakSite{label: label, frames: frames}
		l.sites = append(l.sites, l.known[key])
	}
	for _, s := range []*leakSite{l.known[key], &l.total} {
		s.blocks++
		s.bytes += size
	}
}

// String gives the total, and then the places that have leaked the most.
func (l *Leaks) String() string {
	slices.SortStableFunc(l.sites, func(x, y *leakSite) int { return cmp.Compare(y.bytes, x.bytes) })
	text := l.total.String()
	for _, s := range l.sites[:min(len(l.sites), mostLeakSites)] {
		text += StackLines(s.String()+", allocated", s.frames)
	}
	if more := len(l.sites) - mostLeakSites; more > 0 {
		text += fmt.Sprintf("\nand from %d more places", more)
	}
	return text
}

func (s *leakSite) String() string {
	text := fmt.Sprintf("%v in %d block", s.bytes, s.blocks)
	if s.blocks != 1 {
		text += "s"
	}
	if s.label != "" {
		text += fmt.Sprintf(" %q", s.label)
	}
	return text
}

// StackLines returns lines to append to a message: a heading that says what happened, and the frames. It is empty if there are none.
func StackLines(what string, frames []trace.Frame) string {
	var b strings.Builder
	if len(frames) > 0 {
		fmt.Fprintf(&b, "\n%s at:", what)
	}
	for _, f := range frames {
		fmt.Fprintf(&b, "\n\t%v", f)
	}
	return b.String()
}
