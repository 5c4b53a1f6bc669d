package policy

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/device"
)

// The peak is 1000 MiB, so each reclaim earns 2 MiB, and the leeway is 100 MiB.
func TestTheBudget(t *testing.T) {
	const plenty = 1 << 20
	for _, c := range []struct {
		name                                   string
		reclaims                               int
		needed, attainable, ceiling, allowance device.Size // These are in MiB.
	}{
		{"the allowance starts at zero", 0, 0, plenty, 1000, 0},
		{"each reclaim raises it", 10, 0, plenty, 1020, 20},
		{"the leeway bounds it", 500, 0, plenty, 1100, 100},
		{"near a limit it is an eighth of the headroom", 500, 0, 1400, 1050, 50},
		{"at a limit there is none", 500, 0, 1000, 1000, 0},
		{"what segments in use have needed is granted", 10, 1200, plenty, 1200, 20},
		{"nothing is granted beyond what is attainable", 0, 1200, 1100, 1100, 0},
		{"the placers keep theirs up to two and a half leeways over the peak", 500, 1249, plenty, 1249, 100},
		{"the placers lose theirs after an overrun", 500, 1251, plenty, 1251, 0},
	} {
		b := Budget{Leeway: 0.1}
		for range c.reclaims {
			b.Reclaimed()
		}
		b.Grew(c.needed * MiB)
		b.Grew(0) // A lower figure must change nothing.
		u := Usage{Peak: 1000 * MiB, Attainable: c.attainable * MiB, Headroom: (c.attainable - 1000) * MiB}
		assert.InDelta(t, int64(c.ceiling*MiB), int64(b.Ceiling(u, true)), 1, c.name)
		assert.Equal(t, min(max(1000, c.needed), c.attainable)*MiB, b.Ceiling(u, false), c.name)
		assert.InDelta(t, float64(c.allowance)/1000, b.ForPlacers(u).AllowanceFraction, 1e-9, c.name)
		assert.Equal(t, u.Headroom, b.ForPlacers(u).Headroom, c.name)
	}
}

func TestPausedBlocksDoNotCountInThePeak(t *testing.T) {
	for _, c := range []struct {
		name                 string
		paused, needed, want device.Size
	}{
		{"nothing was paused", 0, 0, 1000},
		{"a part was paused", 400, 0, 600},
		{"segments in use show that more was needed", 400, 800, 800},
		{"the peak is never above the allocated bytes", 400, 1200, 1000},
	} {
		var b Budget
		b.Paused(c.paused)
		b.Paused(0) // A lower figure must change nothing.
		b.Grew(c.needed)
		assert.Equal(t, c.want, b.Peak(1000), c.name)
	}
}
