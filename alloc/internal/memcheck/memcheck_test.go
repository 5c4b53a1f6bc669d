package memcheck

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/device/sim"
)

var errDriver = errors.New("the driver has failed")

type rig struct {
	*Checker[string]
	findings []Finding[string]
}

// onHost returns a checker, a block of the given size whose guard has been written, and the memory of both.
func onHost(t *testing.T, size device.Size) (*rig, Block[string], []byte) {
	dev, err := host.Open(host.Config{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, dev.Close()) })
	r, b := newRig(t, dev, size)
	b.Guard = LeastGuard
	require.NoError(t, r.WriteGuard(b))
	memory, err := dev.Bytes(b.Addr, size+b.Guard)
	require.NoError(t, err)
	return r, b, memory
}

func newRig(t *testing.T, dev device.Device, size device.Size) (*rig, Block[string]) {
	p, err := dev.Map((size + LeastGuard).RoundUp(dev.Info().Granularity))
	require.NoError(t, err)
	return &rig{Checker: New[string](dev, time.Minute)}, Block[string]{Addr: p, Size: size, Info: "a block"}
}

// free adds a block that is under the given holds, and returns the checker's hold on it.
func (r *rig) free(b Block[string], under ...*fence.Hold) *fence.Hold {
	f := &Freed[string]{Block: func() (Block[string], bool) { return b, true }, Work: new(fence.Uses), Hold: new(fence.Hold)}
	for _, h := range under {
		f.Work.AddHold(h)
	}
	r.Add(f)
	return f.Hold
}

func (r *rig) advance(keep int) {
	r.Advance(keep, func(f *Finding[string]) { r.findings = append(r.findings, *f) })
}

func TestAWriteBeyondABlockIsFound(t *testing.T) {
	r, b, memory := onHost(t, 100)
	memory[99] = 1
	assert.Nil(t, r.CheckGuard(b))
	memory[103] = 1
	memory[len(memory)-1] = 1
	want := Finding[string]{Block: b, Offset: 103, Bytes: 2}
	assert.Equal(t, &want, r.CheckGuard(b))
	r.free(b)
	r.advance(0)
	assert.Equal(t, []Finding[string]{want}, r.findings)
}

func TestAWriteAfterTheFreeIsFoundInAnyChunk(t *testing.T) {
	r, b, memory := onHost(t, 2*readChunk+100)
	hold := r.free(b)
	r.advance(1)
	require.True(t, hold.Held())
	memory[readChunk+5] = 0
	memory[b.Size+1] = 0
	r.advance(0)
	assert.Equal(t, []Finding[string]{{Block: b, AfterFree: true, Offset: readChunk + 5, Bytes: 2}}, r.findings)
	assert.False(t, hold.Held())
}

func TestABlockIsPoisonedOnlyAfterItsWorkHasEndedWell(t *testing.T) {
	for want, end := range map[byte]func(*fence.Hold){poisonByte: (*fence.Hold).Release, 7: (*fence.Hold).Taint} {
		r, b, memory := onHost(t, 100)
		memory[0] = 7
		work := new(fence.Hold)
		hold := r.free(b, work)
		r.advance(0)
		assert.EqualValues(t, 7, memory[0])
		assert.True(t, hold.Held())

		work.Poll = func() { end(work) }
		r.advance(0)
		assert.Equal(t, want, memory[0])
		assert.False(t, hold.Held())
		assert.Empty(t, r.findings)
	}
}

func TestTheQuarantineIsBoundedInBlocksAndInBytes(t *testing.T) {
	for _, c := range []struct {
		name  string
		sizes []device.Size
		held  []bool
	}{
		{"the oldest leaves", []device.Size{512, 512, 512}, []bool{false, true, true}},
		{"the bytes just fit", []device.Size{512, quarantineBytes - 512}, []bool{true, true}},
		{"the newest stays whatever its size", []device.Size{512, 2 * quarantineBytes}, []bool{false, true}},
	} {
		dev, err := sim.Open(sim.Config{})
		require.NoError(t, err)
		r, b := newRig(t, dev, 2*quarantineBytes)
		var holds []*fence.Hold
		for _, size := range c.sizes {
			b.Size = size
			holds = append(holds, r.free(b))
		}
		r.advance(2)
		for i, h := range holds {
			assert.Equal(t, c.held[i], h.Held(), "%s: block %d", c.name, i)
		}
	}
}

func TestNoHoldIsReleasedWhileAFillMayBeRunning(t *testing.T) {
	dev, err := sim.Open(sim.Config{})
	require.NoError(t, err)
	r, b := newRig(t, dev, 512)
	dev.Intercept(func(c sim.Call) error {
		if c.Op == sim.OpSynchronize {
			return errDriver
		}
		return nil
	})
	hold := r.free(b)
	r.advance(0)
	require.Len(t, r.findings, 1)
	assert.ErrorIs(t, r.findings[0].Err, errDriver)
	assert.False(t, r.Idle())
	assert.True(t, hold.Held())

	dev.Intercept(nil)
	r.advance(0)
	assert.False(t, hold.Held())
	require.NoError(t, r.Close())
	assert.Zero(t, dev.Usage().Streams)
}
