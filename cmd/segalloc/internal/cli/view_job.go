package cli

import (
	"bytes"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"sync"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/jobpage"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/internal/viewpage"
)

func (f *viewFlags) viewJob(cmd *cobra.Command, args []string) error {
	job, err := f.readJob(cmd, args)
	if err != nil {
		return err
	}
	if f.out != "" {
		return f.saveJob(cmd, job)
	}
	var overview bytes.Buffer
	if err := job.WriteOverview(&overview); err != nil {
		return err
	}
	if err := job.Err(); err != nil {
		cmd.PrintErrln("segalloc:", textfmt.PrintableLines(err.Error()))
	}
	pages := &jobPages{job: job, overview: overview.Bytes()}
	return servePages(cmd, f.port, pages.get)
}

func (f *viewFlags) readJob(cmd *cobra.Command, args []string) (*jobpage.Job, error) {
	for _, path := range args {
		info, err := os.Stat(path)
		if path == standard || err == nil && !info.IsDir() && !info.Mode().IsRegular() {
			return nil, usageError{fmt.Errorf("%s cannot be read twice, as the files of a job must be: save it first", inputName(path))}
		}
	}
	o := viewpage.Options(f.options)
	o.Title = filepath.Base(args[0])
	if absolute, err := filepath.Abs(args[0]); err == nil { // This gives "." its name.
		o.Title = filepath.Base(absolute)
	}
	if len(args) > 1 {
		o.Title += fmt.Sprintf(" and %d more", len(args)-1)
	}
	src, stop := jobSource(cmd, args)
	defer stop()
	return jobpage.Read(cmd.Context(), src, o)
}

// saveJob writes the bundle. If that lacks some of the files, it then fails with their errors.
func (f *viewFlags) saveJob(cmd *cobra.Command, job *jobpage.Job) error {
	if err := f.checkOut(job.Paths()); err != nil {
		return err
	}
	var bundle bytes.Buffer
	p := newProgress(cmd, "making the pages")
	err := job.WriteBundle(cmd.Context(), &bundle)
	p.stop()
	if err != nil {
		return err
	}
	if err := f.save(cmd, bundle.Bytes()); err != nil {
		return err
	}
	return job.Err()
}

// jobPages makes the pages of a job's files as they are asked for. It makes one at a time and
// keeps only the latest, for a reload, so that it takes the memory of one file however many are opened.
type jobPages struct {
	job      *jobpage.Job
	overview []byte

	mu           sync.Mutex
	latest       []byte
	latestNumber int
}

func (p *jobPages) get(r *http.Request) ([]byte, error) {
	query := r.URL.Query()
	if !query.Has("file") {
		return p.overview, nil
	}
	number, err := strconv.Atoi(query.Get("file"))
	if err != nil || number < 0 || number >= len(p.job.Paths()) || strconv.Itoa(number) != query.Get("file") {
		return nil, errNoSuchPage
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.latest != nil && p.latestNumber == number {
		return p.latest, nil
	}
	if err := r.Context().Err(); err != nil { // The browser may have left while another page was made.
		return nil, err
	}
	runtime.GC() // This snapshot then takes the last one's memory, and not as much again.
	var page bytes.Buffer
	if err := p.job.WriteFile(r.Context(), &page, number); err != nil {
		return nil, err
	}
	p.latest = page.Bytes()
	p.latestNumber = number
	return p.latest, nil
}
