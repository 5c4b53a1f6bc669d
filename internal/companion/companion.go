// Package companion lets a package keep state on a value of a package below it,
// which then needs no exported name for that.
package companion

import "sync"

// Set holds one value of each type. To embed it, under a name that is not exported, makes a [Holder].
type Set struct{ byType sync.Map }

func (s *Set) companions() *Set { return s }

// Holder is whatever embeds a [Set].
type Holder interface{ companions() *Set }

// Of returns the one T of h, which starts as a zero value.
func Of[T any](h Holder) *T {
	kept, _ := h.companions().byType.LoadOrStore((*T)(nil), new(T))
	return kept.(*T)
}
