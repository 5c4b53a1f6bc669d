package device_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/device"
)

func TestParseSize(t *testing.T) {
	for text, want := range map[string]device.Size{
		"0": 0, "1048576": device.MiB, "010": 10, "8GiB": 8 * device.GiB, "8 gib": 8 * device.GiB,
		"1.5MiB": 1536 * device.KiB, "500MB": 500e6, "0.001KiB": 1, "9223372036854775807": math.MaxInt64,
	} {
		got, err := device.ParseSize(text)
		assert.NoError(t, err, text)
		assert.Equal(t, want, got, text)
	}
	for _, text := range []string{"", "-1", "8G", "GiB", "1.5", "1,5GiB", "1e9", "0x10", "9223372036854775808", "99999999TiB"} {
		_, err := device.ParseSize(text)
		assert.ErrorIs(t, err, device.ErrInvalid, text)
		assert.ErrorContains(t, err, `"`+text+`"`)
	}
}

func TestSizeString(t *testing.T) {
	for size, want := range map[device.Size]string{
		0: "0 B", 1023: "1023 B", 2 * device.MiB: "2 MiB", 1536 * device.MiB: "1.50 GiB",
		-device.KiB: "-1 KiB", math.MaxInt64: "8.00 EiB", math.MinInt64: "-8 EiB",
	} {
		assert.Equal(t, want, size.String())
	}
}

func TestRoundUp(t *testing.T) {
	for unit, want := range map[device.Size]device.Size{512: 1024, 1000: 1000, 1: 1000, 0: 1000, -512: 1000} {
		assert.Equal(t, want, device.Size(1000).RoundUp(unit))
	}
}
