package session

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// ErrUnfinished means that a session or a communicator is still in use, whatever
// else has gone wrong, and that the call to end it has to be made again.
var ErrUnfinished = errors.New("it has not ended yet")

func unfinished(err error) error { return errors.Join(err, ErrUnfinished) }

func invalid(format string, args ...any) error {
	return fmt.Errorf("segalloc: %w: %s", alloc.ErrInvalid, fmt.Sprintf(format, args...))
}

// finalError is for the error of a call that has changed something, and need not be made again. It keeps the
// text, and of the causes only a fault and those listed: C callers go by the status to know what is theirs.
func finalError(err error, keep ...error) error {
	if err == nil {
		return nil
	}
	e := &reducedError{text: err.Error()}
	for _, kind := range append(keep, device.ErrFault) {
		if errors.Is(err, kind) {
			e.kinds = append(e.kinds, kind)
		}
	}
	return e
}

// reducedError matches nothing but its kinds.
type reducedError struct {
	text  string
	kinds []error
}

func (e *reducedError) Error() string   { return e.text }
func (e *reducedError) Unwrap() []error { return e.kinds }
