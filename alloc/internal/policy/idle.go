package policy

import (
	"iter"

	"github.com/google/btree"

	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
)

// Idle describes an idle segment.
type Idle struct {
	ID             uint64 // It is higher for a newer segment.
	Size           device.Size
	SizePool       sizes.Pool
	HeapID, PoolID uint64 // These identify its heap and its pool.
	Page           bool   // It is the current mapping of a page.
	Withheld       bool   // A peer may still write to it after a failed collective, so it must not serve a request again.
	// Searches is how many searches its pool had made when it became idle. PyTorch measures age that way.
	Searches uint64
}

// IdleSet is a set of idle segments, sorted so that a plan looks only at those that it may name. The zero IdleSet is empty.
type IdleSet struct {
	tree       *btree.BTreeG[Idle]
	bytes      device.Size
	smallBytes device.Size // This is the part of the bytes that is in small segments.
}

const treeDegree = 16

func smaller(x, y Idle) bool {
	if x.SizePool != y.SizePool {
		return x.SizePool < y.SizePool
	}
	if x.Size != y.Size {
		return x.Size < y.Size
	}
	return x.ID < y.ID
}

// Add takes in a segment that the set does not have.
func (c *IdleSet) Add(s Idle) {
	if c.tree == nil {
		c.tree = btree.NewG(treeDegree, smaller)
	}
	c.tree.ReplaceOrInsert(s)
	c.count(s.SizePool, s.Size)
}

// Remove takes out a segment that the set has.
func (c *IdleSet) Remove(s Idle) {
	c.tree.Delete(s)
	c.count(s.SizePool, -s.Size)
}

func (c *IdleSet) count(pool sizes.Pool, bytes device.Size) {
	c.bytes += bytes
	if pool == sizes.Small {
		c.smallBytes += bytes
	}
}

// Bytes returns the size of all the segments.
func (c *IdleSet) Bytes() device.Size { return c.bytes }

// LargestFirst yields the large segments and then the small ones. Among equal sizes the newer comes first.
func (c *IdleSet) LargestFirst() iter.Seq[Idle] {
	return func(yield func(Idle) bool) {
		if c.tree != nil {
			c.tree.Descend(yield)
		}
	}
}

// between yields the segments of a size pool from one size to another, smallest first.
func (c *IdleSet) between(pool sizes.Pool, least, most device.Size) iter.Seq[Idle] {
	return func(yield func(Idle) bool) {
		if c.tree != nil {
			c.tree.AscendRange(Idle{SizePool: pool, Size: least}, Idle{SizePool: pool, Size: most + 1}, yield)
		}
	}
}

// Shed returns a plan that releases usable segments, largest first, until they add up to the excess.
// Large segments are the cheapest to give up, because each takes one driver call whatever its size.
func (c *IdleSet) Shed(excess device.Size, usable func(Idle) bool) Plan {
	plan := Plan{OverBudget: excess > 0}
	for s := range c.LargestFirst() {
		if excess <= 0 {
			break
		}
		if usable(s) {
			plan.Release = append(plan.Release, s)
			excess -= s.Size
		}
	}
	plan.Shortfall = max(excess, 0)
	return plan
}
