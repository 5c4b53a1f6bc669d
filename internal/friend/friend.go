// Package friend lets a package offer methods to the rest of this module without adding them to its public API.
//
// The offering type embeds a [Methods] under an unexported alias, which hides the field from users and from
// the documentation. The rest of the module gets at the methods with [Of]:
//
//	friend.Of(graph).Destroy()
package friend

// Methods holds a value whose methods are for this module alone.
type Methods[T any] struct{ value T }

// Offer returns the Methods that hold value.
func Offer[T any](value T) Methods[T] { return Methods[T]{value} }

func (m *Methods[T]) friend() T { return m.value }

// Of returns the value that x offers.
func Of[T any](x interface{ friend() T }) T { return x.friend() }
