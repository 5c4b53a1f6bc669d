package analysis

import (
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// prose writes text in lines that fit, the first after lead and the others indented as far.
func prose(b *strings.Builder, lead, text string) {
	b.WriteString(textfmt.Wrap(lead+textfmt.Printable(text), strings.Repeat(" ", len(lead))) + "\n")
}

// String returns the explanation for people.
func (e *Explanation) String() string {
	var b strings.Builder
	prose(&b, "", e.Summary)
	b.WriteByte('\n')
	e.writeFigures(&b)
	for _, f := range e.Findings {
		fmt.Fprintf(&b, "\n%s: %v\n", capital(textfmt.Printable(f.Cause.title())), f.Bytes)
		prose(&b, "  ", f.Message)
		for _, line := range f.Details {
			fmt.Fprintf(&b, "    %s\n", textfmt.Printable(line))
		}
	}
	e.writeTrials(&b)
	if len(e.Advice) > 0 {
		b.WriteString("\nWhat to try\n")
	}
	for _, a := range e.Advice {
		lead := "  inferred  "
		if a.Replayed {
			lead = "  replayed  "
		}
		prose(&b, lead, a.Message)
		if a.Setting != "" {
			fmt.Fprintf(&b, "%*s%s\n", len(lead)+2, "", textfmt.Printable(a.Setting))
		}
	}
	return b.String() + textfmt.Notes(e.Notes)
}

func capital(text string) string {
	if text == "" {
		return ""
	}
	_, n := utf8.DecodeRuneInString(text)
	return strings.ToUpper(text[:n]) + text[n:]
}

func (e *Explanation) writeFigures(b *strings.Builder) {
	memory := fmt.Sprintf("%v live", e.Allocated)
	if e.Pending > 0 {
		memory += fmt.Sprintf(", %v in pending frees", e.Pending)
	}
	if e.Reserved > 0 {
		memory = fmt.Sprintf("%v reserved: %s, %v cached", e.Reserved, memory, max(e.Reserved-e.Allocated-e.Pending, 0))
	}
	fmt.Fprintf(b, "device %-3d%s\n", e.Device, memory)
	if e.PeakAllocated > e.Allocated {
		fmt.Fprintf(b, "peak      %v live\n", e.PeakAllocated)
	}
	if f := e.Failure; f != nil {
		fmt.Fprintf(b, "request   %v on stream %#x%s\n", f.Requested, f.Stream, textfmt.Printable(comingFrom(f.Site)))
	}
	switch {
	case e.LimitBelow > 0 && e.Limit < granule:
		prose(b, "limit     ", fmt.Sprintf("under %v (%s)", e.LimitBelow, e.LimitBasis))
	case e.LimitBelow > 0 && e.LimitBelow.String() != e.Limit.String():
		prose(b, "limit     ", fmt.Sprintf("from %v to %v (%s)", e.Limit, e.LimitBelow, e.LimitBasis))
	case e.Limit > 0:
		prose(b, "limit     ", fmt.Sprintf("%v (%s)", e.Limit, e.LimitBasis))
	}
}

func (e *Explanation) writeTrials(b *strings.Builder) {
	if len(e.Trials) == 0 {
		return
	}
	b.WriteString("\nReplayed")
	if e.Failure != nil {
		b.WriteString(" with the request that failed,")
	}
	if e.Limit > 0 {
		fmt.Fprintf(b, " under a limit of %v\n", e.Limit)
	} else {
		b.WriteString(" with no limit\n")
	}
	names, width := make([]string, len(e.Trials)), 0
	for i, t := range e.Trials {
		names[i] = textfmt.Printable(t.Name)
		if t.AsRecorded {
			names[i] += " (as recorded)"
		}
		width = max(width, len(names[i]))
	}
	for i, t := range e.Trials {
		fmt.Fprintf(b, "  %-*s  %s\n", width, names[i], t.outcome(e.Limit))
	}
}

func (t Trial) outcome(limit device.Size) string {
	switch {
	case t.Fits && t.NoRetriesFrom > limit:
		return fmt.Sprintf("fits by retrying; makes no retry from a limit of %v", t.NoRetriesFrom)
	case t.NoRetriesFrom > limit:
		return fmt.Sprintf("runs out; makes no retry from a limit of %v", t.NoRetriesFrom)
	case t.Fits && t.NoRetriesFrom > 0:
		return fmt.Sprintf("fits with no retry, and reserves %v", t.PeakReserved)
	case t.Fits && t.Needs > 0:
		return fmt.Sprintf("fits, and needs %v", t.Needs)
	case t.Fits && limit > 0:
		return fmt.Sprintf("fits, and reserves %v", t.PeakReserved)
	case t.Fits:
		return fmt.Sprintf("reserves %v", t.PeakReserved)
	case t.Needs > 0:
		return fmt.Sprintf("runs out; needs %v", t.Needs)
	}
	return "runs out"
}
