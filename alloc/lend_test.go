package alloc_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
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
