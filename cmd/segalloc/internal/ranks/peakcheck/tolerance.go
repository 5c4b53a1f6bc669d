package peakcheck

import (
	"errors"
	"math"
	"math/big"
	"regexp"
	"strings"

	"github.com/segalloc/segalloc/device"
)

// Tolerance is how far a peak may pass its baseline. The zero Tolerance allows nothing.
type Tolerance struct {
	bytes device.Size
	// percent is a fraction and not a float, so that a peak exactly at the limit passes. It is nil for a size.
	percent *big.Rat
	text    string
}

var percentage = regexp.MustCompile(`^(\d+(?:\.\d*)?|\.\d+) *%$`)

// ParseTolerance reads a percentage such as 2.5%, or a size such as 100MiB.
func ParseTolerance(text string) (Tolerance, error) {
	if m := percentage.FindStringSubmatch(strings.TrimSpace(text)); m != nil {
		percent, _ := new(big.Rat).SetString(m[1]) // The pattern lets only decimal numbers through.
		return Tolerance{percent: percent, text: m[1] + "%"}, nil
	}
	bytes, err := device.ParseSize(text)
	if err != nil {
		return Tolerance{}, errors.New("write a percentage or a size, as in 2.5% or 100MiB")
	}
	return Tolerance{bytes: bytes}, nil
}

// String returns the percentage or the size.
func (t Tolerance) String() string {
	if t.percent != nil {
		return t.text
	}
	return t.bytes.String()
}

// over returns the most bytes by which a baseline may grow.
func (t Tolerance) over(baseline device.Size) device.Size {
	if t.percent == nil {
		return t.bytes
	}
	exact := new(big.Rat).Mul(t.percent, big.NewRat(int64(baseline), 100))
	whole := new(big.Int).Quo(exact.Num(), exact.Denom())
	if !whole.IsInt64() {
		return math.MaxInt64
	}
	return device.Size(whole.Int64())
}
