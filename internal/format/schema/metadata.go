package schema

import (
	"slices"
	"strings"

	"github.com/segalloc/segalloc/internal/format/input"
	"github.com/segalloc/segalloc/internal/format/pyjson"
	"github.com/segalloc/segalloc/trace"
)

// dictLabel returns the label of an event whose user_metadata is a dict, as in "layer=3, phase=forward".
// The dict itself stays in the event's Extra, so that a conversion writes it back.
func dictLabel(extra trace.Extra) string {
	in := input.Of([]byte(extra))
	c := pyjson.NewCursor(in, nil)
	var pairs []string
	for name := range c.Members() {
		if string(name) != keyUserMetadata.String() {
			c.Skip()
			continue
		}
		for key := range c.Members() {
			pair := string(key) + "="
			if first := c.Peek(); first == '{' || first == '[' {
				start := in.Pos
				c.Skip()
				pair += string(extra[start:in.Pos])
			} else {
				pair += string(c.Scalar())
			}
			pairs = append(pairs, pair)
		}
	}
	slices.Sort(pairs) // Equal dicts give one label, whatever the order of their keys.
	return strings.Join(pairs, ", ")
}

// dictLabel works the label out once for all the events that share a Recorded.
func (w *walker) dictLabel(recorded *trace.Recorded) string {
	label, known := w.extras.labels[recorded]
	if !known && recorded != nil && w.spend(entryCost+2*len(recorded.Extra)) {
		label = dictLabel(recorded.Extra)
		w.extras.labels[recorded] = label
	}
	return label
}
