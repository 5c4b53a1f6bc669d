package device

import (
	"fmt"
	"math/big"
	"regexp"
	"strings"
)

// Size is a number of bytes.
type Size int64

// Binary units.
const (
	KiB Size = 1 << (10 * (iota + 1))
	MiB
	GiB
	TiB
)

// RoundUp returns the least multiple of unit that is not below s. If unit is not positive, it returns s.
func (s Size) RoundUp(unit Size) Size {
	if unit <= 0 {
		return s
	}
	return (s + unit - 1) / unit * unit
}

// String formats s for people, as in "512 B", "2 MiB" or "1.46 GiB".
func (s Size) String() string {
	unit, name := Size(1), "B"
	for _, next := range []string{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"} {
		if s/unit < KiB && s/unit > -KiB {
			break
		}
		unit, name = unit*KiB, next
	}
	if s%unit == 0 {
		return fmt.Sprintf("%d %s", s/unit, name)
	}
	return fmt.Sprintf("%.2f %s", float64(s)/float64(unit), name)
}

var sizeSyntax = regexp.MustCompile(`^(\d+(?:\.\d+)?) *([a-z]*)$`)

// ParseSize reads a byte count, or a number with a unit: KiB, MiB, GiB and TiB
// are powers of 1024, and kB, MB, GB and TB powers of 1000. Case is ignored,
// and a fraction of a byte is dropped.
func ParseSize(text string) (Size, error) {
	units := map[string]Size{
		"": 1, "b": 1,
		"kib": KiB, "mib": MiB, "gib": GiB, "tib": TiB,
		"kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12,
	}
	m := sizeSyntax.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if m == nil || units[m[2]] == 0 {
		return 0, fmt.Errorf("%w: size %q: write bytes, or a number and a unit, as in 8GiB or 500MB", ErrInvalid, text)
	}
	unit := units[m[2]]
	n, ok := new(big.Rat).SetString(m[1])
	if !ok || unit == 1 && !n.IsInt() {
		return 0, fmt.Errorf("%w: size %q is not a whole number of bytes: add a unit, as in 1.5GiB", ErrInvalid, text)
	}
	n.Mul(n, big.NewRat(int64(unit), 1))
	whole := new(big.Int).Quo(n.Num(), n.Denom())
	if !whole.IsInt64() {
		return 0, fmt.Errorf("%w: size %q is too large", ErrInvalid, text)
	}
	return Size(whole.Int64()), nil
}
