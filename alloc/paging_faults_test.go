package alloc_test

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/pagetest"
	"github.com/segalloc/segalloc/trace"
)

// withAnAlias leaves an idle page that has a second mapping, because a block has moved.
func (r *rig) withAnAlias() {
	moved, err := r.Resize(r.alloc(32*MiB), 64*MiB)
	require.NoError(r.t, err)
	r.free(moved)
}

func TestAnAliasWhoseUnmapHasFailedIsTriedAgainBeforeItsPage(t *testing.T) {
	for name, again := range map[string]func(*alloc.Allocator) error{"EmptyCache": (*alloc.Allocator).EmptyCache, "Close": (*alloc.Allocator).Close} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.withAnAlias()
			r.dev.Intercept(func(c sim.Call) error {
				if c.Op == sim.OpUnmap {
					return errInjected
				}
				return nil
			})
			require.ErrorIs(t, r.EmptyCache(), errInjected)
			r.dev.Intercept(nil)
			assert.NoError(t, again(r.Allocator))
			assert.Zero(t, r.dev.Usage().Bytes)
		})
	}
}

// Only during a segment's event are the calls refused that wait for segments.
func TestASubscriberCanPauseThePoolWhenABlockHasGotNewPages(t *testing.T) {
	r := newRig(t, alloc.WithTimeout(time.Second))
	pagetest.Fragment(t, r.Allocator, r.DefaultPool(), nil)
	var errs []error
	cancel := r.Subscribe(func(trace.Event) {
		errs = append(errs, r.DefaultPool().Pause(t.Context(), alloc.DiscardContents))
	}, trace.Alloc)
	b := r.alloc(2 * pagetest.Size)
	cancel()
	assert.Equal(t, []error{nil}, errs)
	require.NoError(t, r.DefaultPool().Resume(t.Context()))
	r.free(b)
}

// Each time that the miss has seen the other stream finish with its pages, that stream has used them again.
func TestAMissStopsWaitingForPagesThatAnotherStreamKeepsUsing(t *testing.T) {
	r := newRig(t)
	owner, other := r.stream(), r.stream()
	for _, s := range []*alloc.Stream{other, owner} {
		pagetest.Fragment(t, r.Allocator, r.DefaultPool(), s)
	}
	const forEver = 1000
	var hits atomic.Int32
	r.dev.Intercept(func(c sim.Call) error {
		if c.Op == sim.OpRecord && c.Stream == owner.ID() && hits.Add(1) < forEver {
			b, err := r.Alloc(pagetest.Size, owner)
			assert.NoError(t, errors.Join(err, r.Free(b)))
		}
		return nil
	})
	r.allocOn(pagetest.Size, other)
	assert.Positive(t, hits.Load())
	assert.Less(t, hits.Load(), int32(10))
}

func TestAHeapThatGetsNoAddressesStillReleasesIdleSegments(t *testing.T) {
	r := newRig(t)
	r.dev.Intercept(func(c sim.Call) error {
		if c.Op == sim.OpReserve {
			return device.ErrOutOfMemory
		}
		return nil
	})
	const largest = 1024 * MiB
	for size := 32 * MiB; size <= largest; size += 32 * MiB {
		r.free(r.alloc(size))
	}
	assert.Less(t, r.Stats().ReservedBytes.All.Peak, 3*largest)
}
