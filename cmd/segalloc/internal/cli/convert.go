package cli

import (
	"cmp"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/perfetto"
	"github.com/segalloc/segalloc/snapshot/pprof"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

// outputFormat is a format that convert writes.
type outputFormat string

const (
	toPickle   outputFormat = "pickle"
	toJSON     outputFormat = "json"
	toPprof    outputFormat = "pprof"
	toPerfetto outputFormat = "perfetto"
)

// conversion is what convert is to do, and then its report.
type conversion struct {
	In     string       `json:"in"`
	Out    string       `json:"out"`
	Format outputFormat `json:"format"`
	Gzip   bool         `json:"gzip"`
	Bytes  int64        `json:"bytes"`
}

func convertCommand() *cobra.Command {
	var c conversion
	var asJSON bool
	cmd := &cobra.Command{
		Use:               "convert FILE [OUT]",
		Args:              cobra.RangeArgs(1, 2),
		ValidArgsFunction: completeArgs(files(inputEndings...), files()),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := c.plan(cmd, args, asJSON); err != nil {
				return usageError{err}
			}
			if c.Out != standard {
				if err := checkOut(cmd, c.Out); err != nil {
					return err
				}
			}
			snap, err := readSnapshot(cmd, c.In)
			if err != nil {
				return err
			}
			c.Bytes, err = writeOutput(cmd, c.Out, func(w io.Writer) error { return c.write(w, snap) })
			if err != nil || c.Out == standard {
				return err
			}
			return emit(cmd, &c, asJSON)
		},
	}
	cmd.Flags().StringVarP(&c.Out, "out", "o", "", "the `file` to write, in place of OUT")
	choiceFlag(cmd, &c.Format, "to", "the format: %s (default: by OUT's name)", toPickle, toJSON, toPprof, toPerfetto)
	cmd.Flags().BoolVar(&c.Gzip, "gzip", false, "compress the output (default: if OUT ends in .gz)")
	cmd.Flags().BoolVar(&asJSON, "json", false, "say what was written in JSON; for the format, see --to")
	completeFlag(cmd, "out", files())
	return cmd
}

// plan decides the output and its format, before anything is read.
func (c *conversion) plan(cmd *cobra.Command, args []string, asJSON bool) error {
	c.In = args[0]
	switch flagged := cmd.Flags().Changed("out"); {
	case len(args) == 2 && flagged:
		return errors.New("give the output as OUT or with --out, not both")
	case len(args) == 2:
		c.Out = args[1]
	case !flagged:
		c.Out = standard
	}
	c.Format = cmp.Or(c.Format, formatNamed(c.Out))
	c.Gzip = c.Gzip || snapfile.FormatOf(c.Out).Gzip && !cmd.Flags().Changed("gzip") || c.Format == toPprof
	switch c.Out = outputPath(cmd, c.Out); {
	case c.Out == "":
		return errors.New("the name of the output is empty")
	case c.Format == "" && c.Out == standard:
		return errors.New("name a file to write, or give the format of standard output with --to pickle, json, pprof or perfetto")
	case c.Format == "":
		return fmt.Errorf("the name %s does not say which format to write: end it in .pickle, .json, .pprof or .perfetto.json, or use --to", c.Out)
	case c.Out == standard && asJSON:
		return errors.New("--json prints a summary, and standard output already has the file; for the format, use --to json")
	case c.Out == standard && (c.Gzip || c.Format == toPickle) && isTerminal(cmd.OutOrStdout()):
		return errors.New("the output is binary, and standard output is a terminal: name a file, or redirect it")
	case (c.Format == toPprof || c.Format == toPerfetto) && c.In != standard && c.Out != standard && sameFile(c.In, c.Out):
		return fmt.Errorf("that would replace the snapshot with a %s file, from which it cannot be got back: name another output", c.Format)
	}
	return nil
}

// formatNamed returns the format that a file's name asks for, if any.
func formatNamed(name string) outputFormat {
	name = strings.TrimSuffix(strings.ToLower(name), ".gz")
	for _, known := range []struct {
		format  outputFormat
		endings string
	}{
		{toPerfetto, ".perfetto.json .trace.json .perfetto"}, {toJSON, ".json"}, {toPickle, ".pickle .pkl"}, {toPprof, ".pprof .prof .pb"},
	} {
		for ending := range strings.FieldsSeq(known.endings) {
			if strings.HasSuffix(name, ending) {
				return known.format
			}
		}
	}
	return ""
}

func (c *conversion) write(w io.Writer, snap *snapshot.Snapshot) error {
	switch {
	case c.Format == toPprof:
		return pprof.Write(w, snap)
	case c.Format != toPerfetto:
		return writeSnapshot(w, c.Out, snap, snapfile.Format{JSON: c.Format == toJSON, Gzip: c.Gzip})
	case !c.Gzip:
		return perfetto.Write(w, snap)
	}
	zip := gzip.NewWriter(w)
	if err := perfetto.Write(zip, snap); err != nil {
		return err
	}
	return zip.Close()
}

func (c *conversion) String() string {
	format, out := string(c.Format), textfmt.Printable(c.Out)
	if c.Gzip {
		format += ", gzipped"
	}
	text := fmt.Sprintf("Wrote %s (%s, %v).", out, format, device.Size(c.Bytes))
	switch c.Format {
	case toPprof:
		return text + " Open it with go tool pprof.\n"
	case toPerfetto:
		return text + " Open it in Perfetto.\n"
	default:
		return text + "\n"
	}
}
