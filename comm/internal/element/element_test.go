package element

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm"
)

func TestEveryFiniteValueComesBack(t *testing.T) {
	for _, dataType := range []comm.DataType{comm.Float16, comm.BFloat16, comm.Float8E4M3, comm.Float8E5M2} {
		f := &formats[dataType]
		for i := range 2 * int(f.sign) {
			bits := uint16(i)
			x := f.widen(bits)
			if want := float64(math.Float32frombits(uint32(bits) << 16)); dataType == comm.BFloat16 && !math.IsNaN(want) && x != want {
				t.Fatalf("bfloat16 %#x is %v, not %v", bits, x, want)
			}
			if !math.IsNaN(x) && !math.IsInf(x, 0) && f.narrow(x) != bits {
				t.Fatalf("%v %#x comes back as %#x", dataType, bits, f.narrow(x))
			}
		}
		assert.True(t, math.IsNaN(f.widen(f.narrow(math.NaN()))), dataType)
	}
}

func TestRounding(t *testing.T) {
	for dataType, cases := range map[comm.DataType]map[float64]uint16{
		comm.Float16:    {65504: 0x7bff, 65520: 0x7c00, 0x1p-24: 1, 0x1p-25: 0, 2049: 0x6800, 2051: 0x6802, -1e9: 0xfc00},
		comm.Float8E4M3: {1: 0x38, 448: 0x7e, 1e9: 0x7e, math.Inf(-1): 0xfe, 0x1p-9: 1, 17: 0x58, 19: 0x5a},
		comm.Float8E5M2: {1: 0x3c, 57344: 0x7b, 1e9: 0x7b, 0x1p-16: 1, -9: 0xc8, 11: 0x4a},
	} {
		for x, want := range cases {
			assert.Equal(t, want, formats[dataType].narrow(x), "%v as %v", x, dataType)
		}
	}
}

func TestEveryType(t *testing.T) {
	for dataType := range comm.Float8E5M2 + 1 {
		values := []float64{3, 0, 96}
		if dataType != comm.Uint8 && dataType != comm.Uint32 && dataType != comm.Uint64 {
			values[1] = -2
		}
		var b []byte
		for _, x := range values {
			b = Append(b, dataType, x)
		}
		require.Len(t, b, 3*int(dataType.Size()))
		read := []float64{At(b, dataType, 0), At(b, dataType, 1), At(b, dataType, 2)}
		assert.Equal(t, values, read, dataType)
	}
}
