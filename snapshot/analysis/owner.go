package analysis

import (
	"fmt"

	"github.com/segalloc/segalloc/internal/site"
	"github.com/segalloc/segalloc/trace"
)

// Key is equal for the owners of two reports if they stand for the same code, label or
// size, even in different processes. It matches frames as [Diff] does.
func (o Owner) Key() string {
	if o.Site == nil {
		return o.Name
	}
	key := o.Site.appendKey(nil)
	for _, c := range o.Stack {
		if !site.Incidental(trace.Frame{Function: c.Function, File: c.File, Line: c.Line}) {
			key = c.appendKey(key)
		}
	}
	return string(key)
}

func (c *Call) appendKey(key []byte) []byte {
	return fmt.Appendf(key, "%q %q %d\n", c.Function, perProcess.ReplaceAllString(c.File, ""), c.Line)
}

// UnknownOwner returns what stands for the owner of the blocks in Unknown.
func (r *Ranking) UnknownOwner() Owner { return r.By.unknownOwner() }
