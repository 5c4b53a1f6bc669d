package element

import (
	"math"

	"github.com/segalloc/segalloc/comm"
)

// format is a floating-point format of 8 or 16 bits.
type format struct {
	sign        uint16 // its bit
	fraction    int    // bits
	minExponent int    // the power of two of the least normal number
	largest     uint16 // the bits of the largest finite number
	infinite    bool   // the bits after those are infinity; all others above them are NaN
	saturates   bool   // what is too large becomes the largest, as CUDA converts to 8 bits
}

var formats = [...]format{
	comm.Float16:    {sign: 1 << 15, fraction: 10, minExponent: -14, largest: 0x7bff, infinite: true},
	comm.BFloat16:   {sign: 1 << 15, fraction: 7, minExponent: -126, largest: 0x7f7f, infinite: true},
	comm.Float8E4M3: {sign: 1 << 7, fraction: 3, minExponent: -6, largest: 0x7e, saturates: true},
	comm.Float8E5M2: {sign: 1 << 7, fraction: 2, minExponent: -14, largest: 0x7b, infinite: true, saturates: true},
}

func (f *format) widen(bits uint16) float64 {
	magnitude := bits &^ f.sign
	var x float64
	switch {
	case magnitude <= f.largest:
		steps := max(int(magnitude>>f.fraction)-1, 0) // doublings above the least normal number
		x = math.Ldexp(float64(int(magnitude)-steps<<f.fraction), f.minExponent+steps-f.fraction)
	case magnitude == f.largest+1 && f.infinite:
		x = math.Inf(1)
	default:
		return math.NaN()
	}
	if bits&f.sign != 0 {
		return -x
	}
	return x
}

// narrow rounds to nearest, ties to even.
func (f *format) narrow(x float64) uint16 {
	var sign uint16
	if math.Signbit(x) {
		sign = f.sign
	}
	limit := f.largest
	if !f.saturates {
		limit++
	}
	switch {
	case math.IsNaN(x):
		return f.sign - 1
	case math.IsInf(x, 0):
		return sign | limit
	}
	steps := max(math.Ilogb(x), f.minExponent) - f.minExponent
	units := int(math.RoundToEven(math.Ldexp(math.Abs(x), f.fraction-f.minExponent-steps)))
	return sign | uint16(min(steps<<f.fraction+units, int(limit)))
}
