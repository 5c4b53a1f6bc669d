package cli

import (
	"errors"
	"fmt"
	"net/url"
	"time"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/autodump"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

type dumpFlags struct {
	out     string
	timeout time.Duration
	json    bool
}

func dumpCommand() *cobra.Command {
	var f dumpFlags
	cmd := &cobra.Command{
		Use:  "dump URL",
		Args: cobra.ExactArgs(1),
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.StringVarP(&f.out, "out", "o", "", "the `file` to write, or - for standard output (default: segalloc-HOST-PORT-TIME.pickle)")
	flags.DurationVar(&f.timeout, "timeout", 2*time.Minute, "the longest that the fetch may take; 0 is no bound")
	flags.BoolVar(&f.json, "json", false, "print the summary as JSON")
	completeFlag(cmd, "out", files(snapshotEndings...))
	return cmd
}

func (f *dumpFlags) run(cmd *cobra.Command, args []string) error {
	u, err := parseURL(args[0])
	if err != nil {
		return usageError{err}
	}
	if f.timeout < 0 {
		return usageError{fmt.Errorf("--timeout %v: it must not be negative", f.timeout)}
	}
	asked := snapfile.FormatOf("snapshot." + u.Query().Get("format"))
	if !cmd.Flags().Changed("out") {
		f.out = autodump.FreeName(u.Host, asked)
	}
	path, format, err := snapshotOut(cmd, f.out)
	if err != nil {
		return err
	}
	if path == standard && formatNamed(f.out) == "" {
		format = asked
	}
	snap, err := fetch(cmd, u, f.timeout)
	if err != nil {
		return errors.New(textfmt.Printable(u.Redacted() + ": " + err.Error()))
	}
	r := newDumpReport(u, path, snap)
	if r.FileBytes, err = saveSnapshot(cmd, path, snap, format); err != nil || path == standard && !f.json {
		return err
	}
	return emitBeside(cmd, path, r, f.json)
}

type dumpReport struct {
	URL       string      `json:"url"`
	File      string      `json:"file"`
	FileBytes int64       `json:"file_bytes"`
	Segments  int         `json:"segments"`
	Reserved  device.Size `json:"reserved_bytes"`
	Allocated device.Size `json:"allocated_bytes"`
	Events    int         `json:"events"`
	Dropped   uint64      `json:"dropped_events"`
}

func newDumpReport(u *url.URL, path string, snap *snapshot.Snapshot) *dumpReport {
	r := &dumpReport{URL: u.Redacted(), File: path, Segments: len(snap.Segments)}
	for i := range snap.Segments {
		seg := &snap.Segments[i]
		if r.Allocated += seg.Bytes(snapshot.Allocated); !seg.Paused {
			r.Reserved += seg.Size
		}
	}
	for _, t := range snap.Traces {
		r.Events, r.Dropped = r.Events+len(t.Events), r.Dropped+t.Dropped
	}
	return r
}

func (r *dumpReport) String() string {
	text := fmt.Sprintf("Wrote %s (%v): %s, %v reserved, %v allocated, %s.\n", textfmt.Printable(r.File), device.Size(r.FileBytes),
		textfmt.Count(r.Segments, "segment"), r.Reserved, r.Allocated, textfmt.Count(r.Events, "event"))
	if r.Events == 0 {
		text += "Note: it has no history; run the program with SEGALLOC_CONF=history:100000,stacks:True to record one.\n"
	}
	return text
}
