package holdings

import (
	"cmp"
	"path"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/internal/site"
	"github.com/segalloc/segalloc/trace"
)

// function names a function whatever folder the program was checked out in. An owner that has no site is known by its name alone.
type function struct{ name, file string }

// lines is what one function holds, by line.
type lines map[int]holding

type holding struct {
	analysis.Owner
	bytes device.Size
}

// Since returns the sites that hold more in t than in a table of an earlier version of the program, the most
// first. An edit moves the lines after it, so a function that has lost one of its lines is compared as a whole.
func (t Table) Since(earlier Table) []Excess {
	if t.by != earlier.by {
		return nil
	}
	var all []Excess
	before := earlier.byFunction()
	for f, now := range t.byFunction() {
		was := before[f]
		if !now.hasAll(was) {
			now = now.merged()
			was = was.merged()
		}
		for line, h := range now {
			if usual := was[line].bytes; h.bytes > usual {
				all = append(all, Excess{h.Owner, h.bytes, usual, h.bytes - usual})
			}
		}
	}
	slices.SortFunc(all, func(x, y Excess) int { return cmp.Or(cmp.Compare(y.Extra, x.Extra), cmp.Compare(x.Name, y.Name)) })
	return all
}

func (t Table) byFunction() map[function]lines {
	all := map[function]lines{}
	for _, o := range inOrder(t.bytes) {
		f := function{name: o.Name}
		line := 0
		if o.Site != nil {
			f = function{o.Site.Function, path.Base(strings.ReplaceAll(o.Site.File, `\`, "/"))}
			line = o.Site.Line
		}
		if all[f] == nil {
			all[f] = lines{}
		}
		all[f][line] = holding{o.Owner, all[f][line].bytes + t.bytes[o]}
	}
	return all
}

func (l lines) hasAll(other lines) bool {
	for line := range other {
		if _, has := l[line]; !has {
			return false
		}
	}
	return true
}

// merged returns the whole function as line 0. Only functions with sites have several lines.
func (l lines) merged() lines {
	var whole holding
	for _, h := range l {
		whole.bytes += h.bytes
		whole.Site = &analysis.Call{Function: h.Site.Function, File: h.Site.File}
	}
	whole.Name = site.Describe(trace.Frame{Function: whole.Site.Function, File: whole.Site.File})
	return lines{0: whole}
}
