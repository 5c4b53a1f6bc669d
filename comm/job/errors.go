package job

import (
	"errors"
	"fmt"
	"strings"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/textfmt"
)

var (
	// ErrNoLauncher means that no launcher started this process. It can run alone: join Env{Size: 1}.
	ErrNoLauncher = errors.New("job: not started by torchrun, srun, mpirun or segalloc launch")
	// ErrRefused means that this rank does not belong to the job at the master's address.
	ErrRefused = errors.New("job: turned away")
	// ErrLate means that a meeting went ahead without this rank, which should exit.
	ErrLate = errors.New("job: the others met without this rank")
	// ErrClosed means that this rank has left the job. It matches [alloc.ErrClosed].
	ErrClosed = fmt.Errorf("job: %w", alloc.ErrClosed)
)

func invalid(format string, args ...any) error {
	return fmt.Errorf("job: %w: %s", alloc.ErrInvalid, fmt.Sprintf(format, args...))
}

// MissingError names the ranks for want of which Join or Meet failed. Each list ascends.
// It wraps the context's error if a context ended the wait, this rank's or another's.
type MissingError struct {
	// Missing had not come. If the rank that gathers the others does not answer, it alone is named.
	Missing []int
	// Died have ended without Close, or have stopped answering. Left have called Close.
	Died, Left []int

	during, detail string
	cause          error
}

func (e *MissingError) Error() string {
	var parts []string
	add := func(ranks []int, what string) {
		if len(ranks) > 0 {
			parts = append(parts, textfmt.Ranks(ranks)+" "+what)
		}
	}
	add(e.Died, "died")
	add(e.Left, "left")
	add(e.Missing, "did not come")
	text := "job: " + e.during + ": " + strings.Join(parts, "; ")
	if e.detail != "" {
		text += " (" + e.detail + ")"
	}
	if e.cause != nil {
		text += ": " + e.cause.Error()
	}
	return text
}

func (e *MissingError) Unwrap() error { return e.cause }
