// Package rankfiles finds the snapshots of a job among files and folders, reads them one at a
// time, and tells from their names which rank wrote each.
//
// A file is recognised by its contents, so every file in a folder is tried. One that is no snapshot is a
// stray, unless its name says that it should have been one. Then it stays in the job, with its error.
//
// A file's rank is the number after the last "rank" in its path, other than a local, tensor-parallel or similar one.
// Failing that, it is the last number that counts from 0 across the files and does not follow a word such as "step".
// If ranks have several files, those that were written together are a round, and ranks are compared within a round.
package rankfiles

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

// File is one snapshot of a job.
type File struct {
	Path string `json:"file"`
	// Rank is nil if the path does not tell it.
	Rank *int `json:"rank"`
	// Name is the path without the folders that all the job's files share.
	Name string `json:"-"`
	// Round names the files that were written together, one by each rank, as in "iteration_20" or "rank*_step20.pickle".
	// It is empty if no rank has more than one file.
	Round string `json:"round,omitempty"`
}

// Member is a file, and what was made of it. If Err is not nil, it names the file, and there is no Value.
type Member[T any] struct {
	File
	Value T
	Err   error
}

// Stray is a file in a folder that is no snapshot.
type Stray struct {
	Path   string `json:"file"`
	Reason string `json:"reason"`
}

// Job is what [Read] found.
type Job[T any] struct {
	// Members is in the order of the rounds, and then of the ranks. At least one has a Value.
	Members []Member[T]
	Strays  []Stray
	// Notes names the strays, and the ranks that a folder lacks, in clauses without a full stop.
	Notes []string
}

// Source is where the snapshots of a job are.
type Source struct {
	// Args is paths of files and folders, or "-".
	Args []string
	// Open reads a snapshot. Its errors name the file.
	Open func(path string) (*snapshot.Snapshot, error)
	// Progress, if not nil, is told before each file how many are done.
	Progress func(path string, done, total int)
}

// openInPlace reads a snapshot into the memory of the one before, which it collects first. With an empty
// heap, the runtime would then give that memory back to the system only to fault it in again, and would
// collect at every doubling. A reader makes little garbage, so the collector is slowed while it runs.
func (src Source) openInPlace(path string) (*snapshot.Snapshot, error) {
	const whileReading = 400 // percent
	usual := debug.SetGCPercent(whileReading)
	defer debug.SetGCPercent(usual)
	runtime.GC()
	return src.Open(path)
}

// attempt is what came of reading a candidate.
type attempt[T any] struct {
	candidate
	Member[T]
	// refusal says why the file may be a stray. It is nil for a snapshot that holds something.
	refusal error
}

var errNothing = errors.New("it holds no memory and no events")

// Read calls digest with each snapshot in turn. It keeps no snapshot, so if digest keeps none either,
// a job takes the memory of its largest file. It fails if nothing could be made of any file.
func Read[T any](ctx context.Context, src Source, digest func(*snapshot.Snapshot) (T, error)) (*Job[T], error) {
	candidates := list(src.Args)
	attempts := make([]attempt[T], len(candidates))
	for i, c := range candidates {
		if src.Progress != nil {
			src.Progress(c.path, i, len(candidates))
		}
		attempts[i] = try(c, src, digest)
		if err := ctx.Err(); err != nil {
			return nil, err
		}
	}
	job := sortOut(attempts)
	if len(job.Members) == 0 {
		return nil, noSnapshotError(src.Args, job.Strays)
	}
	if !slices.ContainsFunc(job.Members, func(m Member[T]) bool { return m.Err == nil }) {
		return nil, job.Err()
	}
	if !slices.ContainsFunc(candidates, func(c candidate) bool { return c.named }) {
		job.Notes = append(job.Notes, missingRanks(job.Members)...)
	}
	return job, nil
}

// noSnapshotError says what the first stray is, since that may name the command which reads it.
func noSnapshotError(folders []string, strays []Stray) error {
	text := "there is no snapshot in " + strings.Join(folders, " or ")
	if len(strays) == 0 {
		return errors.New(text)
	}
	return fmt.Errorf("%s, only %s, such as %s", text, textfmt.Count(len(strays), "other file"), strays[0].Reason)
}

func try[T any](c candidate, src Source, digest func(*snapshot.Snapshot) (T, error)) attempt[T] {
	a := attempt[T]{candidate: c}
	a.Path = c.path
	var snap *snapshot.Snapshot
	a.Err = c.err
	if a.Err == nil {
		snap, a.Err = src.openInPlace(c.path)
	}
	if a.Err != nil {
		a.refusal = a.Err
		return a
	}
	if Empty(snap) && len(snap.Devices) == 0 { // Any file that says "[]" reads as such a snapshot.
		a.refusal = fmt.Errorf("%s: %w", textfmt.Printable(c.path), errNothing)
	}
	value, err := digest(snap)
	if err != nil {
		a.Err = fmt.Errorf("%s: %w", textfmt.Printable(c.path), err)
		return a
	}
	a.Value = value
	return a
}

// sortOut tells the members from the strays, and puts the members in order.
func sortOut[T any](attempts []attempt[T]) *Job[T] {
	shapes := map[string]bool{}
	endings := map[string]bool{}
	for _, a := range attempts {
		if a.refusal == nil {
			shapes[shape(filepath.Base(a.Path))] = true
			endings[ending(a.Path)] = true
		}
	}
	job := &Job[T]{Strays: []Stray{}}
	for _, a := range attempts {
		end := ending(a.Path)
		promised := end == ".pickle" || end == ".pkl" || end == ".json" && endings[end]
		if a.refusal == nil || a.named || shapes[shape(filepath.Base(a.Path))] || promised && !isSomethingElse(a.refusal, end) {
			job.Members = append(job.Members, a.Member)
		} else {
			job.Strays = append(job.Strays, Stray{a.Path, a.refusal.Error()})
		}
	}
	files := make([]*File, len(job.Members))
	for i := range job.Members {
		files[i] = &job.Members[i].File
	}
	identify(files)
	slices.SortStableFunc(job.Members, func(x, y Member[T]) int { return compareFiles(x.File, y.File) })
	job.noteStrays()
	return job
}

// isSomethingElse reports whether a file that was refused is sound, and was never meant to be a snapshot.
func isSomethingElse(refusal error, ending string) bool {
	return errors.Is(refusal, snapfile.ErrNotSnapshot) || errors.Is(refusal, snapfile.ErrCode) ||
		errors.Is(refusal, errNothing) && ending == ".json"
}

// ending returns the extension of a file, without any for gzip.
func ending(path string) string {
	return filepath.Ext(strings.TrimSuffix(strings.ToLower(path), ".gz"))
}

func (j *Job[T]) noteStrays() {
	if len(j.Strays) == 0 {
		return
	}
	names := make([]string, len(j.Strays))
	for i, s := range j.Strays {
		names[i] = filepath.Base(s.Path)
	}
	what := "that are not snapshots"
	if len(names) == 1 {
		what = "that is not a snapshot"
	}
	j.Notes = append(j.Notes, fmt.Sprintf("passed over %s %s: %s", textfmt.Count(len(names), "file"), what, someOf(names)))
}

// Err joins the errors of the members. It is nil if there are none.
func (j *Job[T]) Err() error {
	var all []error
	for _, m := range j.Members {
		all = append(all, m.Err)
	}
	return Join(all)
}

// Join is [errors.Join] for the errors of a job's files. The result is [analysis.ErrLacks]
// only if they all are, since a file that cannot be read is the graver fault.
func Join(all []error) error {
	joined := errors.Join(all...)
	if slices.ContainsFunc(all, func(err error) bool { return err != nil && !errors.Is(err, analysis.ErrLacks) }) {
		return errors.New(joined.Error())
	}
	return joined
}

// Empty reports whether a snapshot has no segments and no events.
func Empty(snap *snapshot.Snapshot) bool {
	return len(snap.Segments) == 0 && !slices.ContainsFunc(snap.Traces, func(t snapshot.Trace) bool { return len(t.Events)+len(t.Initial) > 0 })
}

// missingRanks names the gaps in each round. A rank that crashed leaves no file.
func missingRanks[T any](members []Member[T]) (notes []string) {
	ranksOf := map[string][]int{}
	var rounds []string
	for _, m := range members {
		if m.Rank == nil {
			continue
		}
		if ranksOf[m.Round] == nil {
			rounds = append(rounds, m.Round)
		}
		ranksOf[m.Round] = append(ranksOf[m.Round], *m.Rank)
	}
	for _, round := range rounds {
		if gaps := gapsIn(ranksOf[round]); len(gaps) > 0 {
			notes = append(notes, "there is no file of "+textfmt.Ranks(gaps)+inRound(round))
		}
	}
	return notes
}

// gapsIn takes rising ranks. Those before the first are gaps only if they are few, since a folder may be one machine's.
func gapsIn(ranks []int) (gaps []int) {
	next := ranks[0]
	if next < len(ranks) {
		next = 0
	}
	for _, rank := range ranks {
		for ; next < rank; next++ {
			gaps = append(gaps, next)
		}
		next = rank + 1
	}
	return gaps
}
