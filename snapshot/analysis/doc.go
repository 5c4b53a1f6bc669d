// Package analysis answers questions about a snapshot, ours or PyTorch's: how much
// memory there is, who holds it, what grew, and why it ran out.
//
// Each report encodes as JSON. Its String is the form for people, in which
// control characters from the file are escaped; its fields have them as they are.
package analysis

import "errors"

// ErrLacks means that a snapshot does not hold what a report needs. The error says how to record it.
var ErrLacks = errors.New("the snapshot lacks what is needed")
