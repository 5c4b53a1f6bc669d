package stress

import (
	"fmt"
	"strings"
	"time"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// Report is what a run did and found.
type Report struct {
	Seed uint64 `json:"seed"`
	// Ops is the sum of the activities that were done, injected faults aside.
	Ops int64 `json:"ops"`

	// The findings, by [Kind].
	Corruptions         int64 `json:"corruptions"`
	LeakedSegments      int64 `json:"leaked_segments"`
	LeakedRegistrations int64 `json:"leaked_registrations"`
	Violations          int64 `json:"violations"`

	Elapsed time.Duration `json:"elapsed_ns"`
	Rounds  int64         `json:"rounds"`
	Limit   device.Size   `json:"limit_bytes"` // of each allocator
	// Interrupted says that the context ended the run, so some activities may not have been done.
	Interrupted bool `json:"interrupted"`
	// Activities lists what the run did. It leaves out what the devices cannot do.
	Activities []Activity `json:"activities"`
	// Findings describes the first 20 findings, and the first of each kind. Later ones often follow from the first.
	Findings []Finding `json:"findings"`
	// Stacks has the stacks of all goroutines at a hang, or the stack of a panic.
	Stacks string `json:"stacks,omitempty"`
}

// Activity says how often a run did one thing, such as "collective".
type Activity struct {
	Name string `json:"name"`
	Done int64  `json:"done"`
	// Failed counts the attempts that ended in an error that was to be expected: an
	// injected one, or memory that was short, paused or busy. Any other is a violation.
	Failed int64 `json:"failed"`
}

// Kind is a kind of finding.
type Kind string

// The kinds.
const (
	Corruption         Kind = "corruption"          // bytes that were read back are wrong
	LeakedSegment      Kind = "leaked_segment"      // it is still mapped after all was freed and the cache emptied
	LeakedRegistration Kind = "leaked_registration" // a communicator or target has ended, and still holds it
	Violation          Kind = "violation"           // a broken rule, an unexpected error, a panic, a hang, or an activity that never succeeded
)

// Finding is one fault that a run found.
type Finding struct {
	Kind    Kind   `json:"kind"`
	Message string `json:"message"`
}

// String formats f as in "corruption: rank 0: ...".
func (f Finding) String() string {
	return strings.ReplaceAll(string(f.Kind), "_", " ") + ": " + f.Message
}

func (r *Report) totals() string {
	return strings.Join([]string{
		textfmt.Count(int(r.Corruptions), "corruption"), textfmt.Count(int(r.LeakedSegments), "leaked segment"),
		textfmt.Count(int(r.LeakedRegistrations), "leaked registration"), textfmt.Count(int(r.Violations), "violation"),
	}, ", ")
}

// Err returns nil if the run found nothing. Otherwise it has the counts and the first finding.
func (r *Report) Err() error {
	if len(r.Findings) == 0 {
		return nil
	}
	return fmt.Errorf("stress: seed %d: %s; first %v", r.Seed, r.totals(), r.Findings[0])
}

// String returns a table of the activities, then the stacks and the findings, then the totals.
func (r *Report) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%-26s %10s %8s\n", "activity", "done", "failed")
	for _, a := range r.Activities {
		fmt.Fprintf(&b, "%-26s %10d %8d\n", a.Name, a.Done, a.Failed)
	}
	if r.Stacks != "" {
		fmt.Fprintf(&b, "\n%s\n", strings.TrimSpace(r.Stacks))
	}
	if len(r.Findings) > 0 {
		b.WriteByte('\n')
	}
	for _, f := range r.Findings {
		fmt.Fprintln(&b, f)
	}
	fmt.Fprintf(&b, "\n%s in %v and %s, under a limit of %v a rank",
		textfmt.Count(int(r.Ops), "operation"), r.Elapsed.Round(100*time.Millisecond), textfmt.Count(int(r.Rounds), "round"), r.Limit)
	if r.Interrupted {
		b.WriteString("; interrupted")
	}
	fmt.Fprintf(&b, "\n%s\n", r.totals())
	return b.String()
}
