package cli

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/snapshot/viewer"
)

type viewFlags struct {
	options viewer.Options
	out     string
	port    uint16
}

func viewCommand() *cobra.Command {
	var f viewFlags
	cmd := &cobra.Command{
		Use:               "view FILE...",
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: files(inputEndings...),
		RunE:              f.run,
	}
	cmd.Flags().StringVarP(&f.out, "out", "o", "", "write the page to this `file`, and do not serve it; - is standard output")
	cmd.Flags().Uint16Var(&f.port, "port", 0, "the `port` to serve on (default: a free one)")
	sizeFlag(cmd, &f.options.Limit, "limit", "the most that may be reserved, such as 8GiB (default: inferred from the file)")
	sizeFlag(cmd, &f.options.Request, "request", "the size of a request that failed, for a file that does not record it")
	deviceFlag(cmd, &f.options.Device, "the device to open at (default: the one that failed, or else the busiest)")
	completeFlag(cmd, "out", files("html"))
	return cmd
}

func (f *viewFlags) run(cmd *cobra.Command, args []string) error {
	toFile := cmd.Flags().Changed("out")
	switch {
	case toFile && cmd.Flags().Changed("port"):
		return usageError{errors.New("--out writes a file, and so cannot go with --port")}
	case toFile && f.out == "":
		return usageError{errors.New("--out needs the name of a file, or - for standard output")}
	}
	if err := f.checkOut(args); err != nil {
		return err
	}
	if rankfiles.Several(args) {
		return f.viewJob(cmd, args)
	}
	page, err := f.page(cmd, args[0])
	if err != nil {
		return err
	}
	if !toFile {
		return servePages(cmd, f.port, func(*http.Request) ([]byte, error) { return page, nil })
	}
	return f.save(cmd, page)
}

// checkOut refuses an --out that is one of the snapshots.
func (f *viewFlags) checkOut(paths []string) error {
	for _, path := range paths {
		if path != standard && sameFile(path, f.out) {
			return usageError{fmt.Errorf("--out %s would replace the snapshot", f.out)}
		}
	}
	return nil
}

func (f *viewFlags) save(cmd *cobra.Command, page []byte) error {
	_, err := writeOutput(cmd, outputPath(cmd, f.out), func(w io.Writer) error {
		_, err := w.Write(page)
		return err
	})
	return err
}

func (f *viewFlags) page(cmd *cobra.Command, path string) ([]byte, error) {
	snap, err := readSnapshot(cmd, path)
	if err != nil {
		return nil, err
	}
	p := newProgress(cmd, "analysing "+inputName(path))
	defer p.stop()
	f.options.Title = filepath.Base(inputName(path))
	f.options.Progress = func(done, total int) { p.update(int64(done), int64(total)) }
	var page bytes.Buffer
	if err := viewer.Write(cmd.Context(), &page, snap, f.options); err != nil {
		return nil, fmt.Errorf("%s: %w", inputName(path), err)
	}
	return page.Bytes(), nil
}
