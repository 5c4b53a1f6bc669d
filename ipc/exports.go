package ipc

import (
	"maps"
	"sync"

	"github.com/segalloc/segalloc/alloc"
)

// leastSweep is how many blocks an exportTable may have before it first looks for those that have been freed.
const leastSweep = 64

// exportTable numbers the blocks that have been exported. It is safe for concurrent use.
type exportTable struct {
	alloc *alloc.Allocator

	mu      sync.Mutex
	numbers map[alloc.Block]uint64
	blocks  map[uint64]alloc.Block
	last    uint64 // This is the newest number. No number is used again.
	sweepAt int
}

func newExportTable(a *alloc.Allocator) *exportTable {
	return &exportTable{alloc: a, numbers: map[alloc.Block]uint64{}, blocks: map[uint64]alloc.Block{}, sweepAt: leastSweep}
}

// add returns the number of a block, which is the same each time.
func (t *exportTable) add(b alloc.Block) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	if number, known := t.numbers[b]; known {
		return number
	}
	if len(t.blocks) >= t.sweepAt {
		t.sweep()
	}
	t.last++
	t.numbers[b] = t.last
	t.blocks[t.last] = b
	return t.last
}

// sweep forgets the blocks that have been freed. It runs each time that the table has doubled, so an export costs constant time on average.
func (t *exportTable) sweep() {
	maps.DeleteFunc(t.blocks, func(_ uint64, b alloc.Block) bool {
		_, err := t.alloc.SegmentsOf(b)
		if err != nil {
			delete(t.numbers, b)
		}
		return err != nil
	})
	t.sweepAt = max(2*len(t.blocks), leastSweep)
}

func (t *exportTable) find(number uint64) (b alloc.Block, found bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	b, found = t.blocks[number]
	return b, found
}
