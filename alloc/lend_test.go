package alloc_test

import (
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

func TestTheDefaultPoolBorrowsWhatItsOwnLimitCouldNeverHold(t *testing.T) {
	r := newRig(t, torch)
	r.free(r.allocFrom(r.namedPool("lent", alloc.Lent()), 40*MiB))
	require.NoError(t, r.DefaultPool().SetLimit(16*MiB))
	r.alloc(2 * MiB) // needs a segment of 20 MiB
}

func TestAHandlerCanFreeABlockThatIsLargerThanALoweredLimit(t *testing.T) {
	var r *rig
	var spare alloc.Block
	r = newRig(t, torch, alloc.WithOOMHandler(func(*alloc.OOMError) bool { return r.Free(spare) == nil }))
	spare = r.alloc(20 * MiB)
	require.NoError(t, r.SetLimit(16*MiB))
	r.alloc(2 * MiB)
}

func TestTheDefaultPoolBorrowsWhatAClosedStreamLeftInALentPool(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRigOf(t, 2*MiB, policy)
		s := r.stream()
		r.mustAllocIn(r.mustPool("lender", alloc.Lent()), KiB, s)
		require.NoError(t, s.Close())
		assert.Equal(t, "1+1 KiB", r.place(r.alloc(KiB)))
	})
}

func TestTheDefaultPoolWaitsForThePendingFreesOfALentPool(t *testing.T) {
	r := newRigOf(t, 20*MiB, torch)
	b, user := r.mustAllocIn(r.mustPool("lender", alloc.Lent()), 20*MiB, nil), r.stream()
	require.NoError(t, r.RecordStream(b, user))
	time.AfterFunc(20*time.Millisecond, r.hold(user))
	r.free(b)
	assert.Equal(t, b.Ptr(), r.alloc(12*MiB).Ptr())
}

func TestTheDefaultPoolBorrowsALargeBlockWhileItsOwnHeapIsInUse(t *testing.T) {
	r := newRigOf(t, 18*MiB)
	r.mustAllocIn(r.mustPool("lender", alloc.Lent()), 4*MiB, nil)
	pair(t, r.Allocator, KiB, nil)
	r.alloc(KiB)
	var wg sync.WaitGroup
	for _, size := range []device.Size{KiB, 4 * MiB} {
		wg.Go(func() {
			for range 100 {
				pair(t, r.Allocator, size, nil)
			}
		})
	}
	wg.Wait()
	assert.EqualValues(t, 2, r.Stats().DeviceAllocs)
}
