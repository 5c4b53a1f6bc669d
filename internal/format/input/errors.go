package input

import (
	"errors"
	"fmt"
)

// What can be wrong with a file of a known format.
var (
	ErrTruncated = errors.New("truncated")
	ErrDamaged   = errors.New("damaged")
)

// Truncated says that what, such as "the pickle", stops short after so many bytes.
func Truncated(what string, length int64) error {
	return fmt.Errorf("%s is %w: it stops after %d bytes", what, ErrTruncated, length)
}

// Damaged says what is wrong with what, and where.
func Damaged(what, why string, offset int64) error {
	return fmt.Errorf("%s is %w at byte %d: %s", what, ErrDamaged, offset, why)
}
