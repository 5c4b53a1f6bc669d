// Package analysis makes the reports on a snapshot: how much memory there is, who holds it, what grew, and why it ran out.
//
// The public package snapshot/analysis is its front. It documents the options and the rules of each report, and has
// aliases of the types of the results. So an exported field or method of a result is public API, and its JSON name is
// the command's output. What only the command and the viewer need of a result is a function here, and not a method.
package analysis

import "errors"

// ErrLacks means that a snapshot does not hold what a report needs. The error says how to record it.
var ErrLacks = errors.New("the snapshot lacks what is needed")
