package flight

import (
	"fmt"
	"strings"

	"github.com/segalloc/segalloc/internal/textfmt"
)

// Kind says what a [Finding] found.
type Kind string

// The kinds of finding.
const (
	// Mismatch: ranks disagree on a collective, or the ends of a send on its size.
	Mismatch Kind = "mismatch"
	// Order: ranks wait for each other in a cycle, having issued operations in different orders.
	Order Kind = "order"
	// Crossed: such a cycle in which all ranks send first, or all receive first.
	Crossed Kind = "crossed"
	// Absent: a rank never issued a collective, and nothing in its dump holds it up.
	Absent Kind = "absent"
	// Unmatched: a rank never issued its end of a send or receive, and nothing in its dump holds it up.
	Unmatched Kind = "unmatched"
	// ClosedEarly: a rank closed the group without issuing an operation that others did.
	ClosedEarly Kind = "closed"
	// Late: a rank issued an operation only after another had given up on it.
	Late Kind = "late"
	// NoDump: an operation waits, and some of its ranks left no record of the group.
	NoDump Kind = "no-dump"
	// Stalled: all ranks issued an operation and agree on it, yet it did not end.
	Stalled Kind = "stalled"
	// GroupFailed: a group failed with no operation unfinished.
	GroupFailed Kind = "failed"
	// Blocked: an operation waits for a rank that is stuck in another.
	Blocked Kind = "blocked"
)

// Finding is one thing that is wrong. Its text is safe to print on a terminal.
type Finding struct {
	Kind      Kind   `json:"kind"`
	Group     string `json:"group"` // its ID
	GroupName string `json:"group_name,omitempty"`
	// Sequence is the collective's, or the Turn of a send or receive.
	Sequence uint64 `json:"sequence,omitempty"`
	// Suspects holds the ranks to look at, by their numbers in the job and in rising
	// order. It may be empty. A consequence has the suspects of its cause.
	Suspects []int `json:"suspects"`
	// Skipped says that the suspects seem to have left out one call.
	Skipped bool `json:"skipped,omitempty"`
	// Consequence says that an earlier finding explains this one.
	Consequence bool `json:"consequence,omitempty"`

	Message string   `json:"message"`
	Details []string `json:"details,omitempty"`
	// Doubts gives the reasons why Suspects may be wrong, such as a missing dump or a call that a ring has lost.
	Doubts []string `json:"doubts,omitempty"`
}

// text returns the finding with its details and doubts, each on a line.
func (f Finding) text() string {
	lines := append([]string{string(f.Kind) + ": " + f.Message}, f.Details...)
	for _, doubt := range f.Doubts {
		lines = append(lines, "Unsure: "+doubt)
	}
	return strings.Join(lines, "\n  ") + "\n"
}

// Report is what [Analyze] finds in a job's dumps. Its JSON is what `segalloc hang --json` prints.
type Report struct {
	Dumps   int `json:"dumps"`   // the dumps that were used
	Devices int `json:"devices"` // the devices that wrote them
	Groups  int `json:"groups"`
	// Findings has the likeliest cause first, and consequences last. It is empty if nothing is wrong.
	Findings []Finding `json:"findings"`
	// Notes says what was left out, or could not be compared.
	Notes []string `json:"notes,omitempty"`
}

// shown is the most causes, consequences or notes that a report prints.
const shown = 10

// String is the form for people. It cuts long lists short.
func (r Report) String() string {
	var causes, consequences, notes []string
	for _, f := range r.Findings {
		if f.Consequence {
			consequences = append(consequences, "  "+f.Message)
		} else {
			causes = append(causes, f.text())
		}
	}
	for _, note := range r.Notes {
		notes = append(notes, "note: "+note)
	}
	var b strings.Builder
	list := func(items []string) {
		for _, item := range abridged(items) {
			b.WriteString(item + "\n")
		}
	}
	list(causes)
	if len(consequences) > 0 {
		b.WriteString("As a result:\n")
		list(consequences)
		b.WriteString("\n")
	}
	if len(r.Findings) == 0 && r.Dumps > 0 {
		b.WriteString("Nothing is wrong: these ranks agree, and no operation is waiting.\n")
	}
	list(notes)
	fmt.Fprintf(&b, "Read %s of %s, with %s.\n", textfmt.Count(r.Dumps, "dump"), textfmt.Count(r.Devices, "device"), textfmt.Count(r.Groups, "group"))
	return b.String()
}
