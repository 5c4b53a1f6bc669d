package ranklist

import (
	"fmt"

	"github.com/segalloc/segalloc/alloc"
)

// pair has the fields of comm.Pair, which this package cannot import.
type pair = struct{ From, To int }

// CheckPairs returns an error unless the pairs can be a permute among size ranks: no rank sends twice, and none receives twice.
func CheckPairs[P ~pair](pairs []P, size int) error {
	taken := make([]bool, 2*size)
	sends, receives := taken[:size], taken[size:]
	for _, given := range pairs {
		p := pair(given)
		switch {
		case p.From < 0 || p.From >= size || p.To < 0 || p.To >= size:
			return fmt.Errorf("%w: the pair %d>%d is outside %d ranks", alloc.ErrInvalid, p.From, p.To, size)
		case sends[p.From]:
			return fmt.Errorf("%w: rank %d sends twice", alloc.ErrInvalid, p.From)
		case receives[p.To]:
			return fmt.Errorf("%w: rank %d receives twice", alloc.ErrInvalid, p.To)
		}
		sends[p.From], receives[p.To] = true, true
	}
	return nil
}
