// Package policy decides where blocks go, what size of segment to map, and which idle segments to give back.
//
// It only decides. Every function here takes data and returns data: none takes a lock, reads a clock
// or calls a device. Package alloc gathers the data and carries the decision out.
//
// A policy is asked at two moments:
//
//   - On each large request, the heap's [Placer] returns the [Bounds] of the segments that the
//     block may go in. This is on the path of a cache hit, so it is a concrete type (placer.go).
//   - When the cache cannot serve a request, the pool's [Policy] is shown a [Miss] and returns a [Plan].
//
// Once a heap has turned to pages, the pool's [Paging] decides about its large blocks instead (paging.go).
//
// There are two implementations. The one in lean.go is both lean and tight, which differ only in
// their numbers (params.go) and in that tight has no allowance (budget.go). The one in torch.go is PyTorch's.
//
// To add a policy:
//
//  1. Implement [Policy] in a file of its own, and return it from [New]. To embed lean is a good start.
//  2. Choose its [Traits]. Unless FirstFit is false, the placer refuses a block any idle segment that is much larger than
//     the block. Keep FirstFit if you embed lean, which sizes and takes over segments by what the placer has learned.
//     Unless ReleasesToLowerPeak is true, the pool's idle segments are not in Miss.Surplus.
//  3. Give it a name in package settings and a constant in package alloc.
//  4. Add it to each list of policies, which a search for Tight finds: in the tests, the stress test, bench/memory,
//     the command and the manual. To have "segalloc explain" suggest it, add it to the trials in internal/analysis too.
package policy

import (
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/settings"
)

// Policy is the decisions for one pool.
type Policy interface {
	Traits() Traits
	// Request rounds a size, and says which free blocks may serve it. A hit does not call it, and only aligns
	// the size. So it may do more than that only when the policy is Tunable and some tuning is set.
	Request(size device.Size, tuning *settings.Torch) Request
	// SegmentSize returns the size of segment to map, and the size to map instead when memory is short.
	// The smaller size is tried only after the idle segments that could help have been released.
	SegmentSize(Miss) (want, least device.Size)
	// BeforeGrowth returns what to do before a segment of the given size is mapped.
	BeforeGrowth(m Miss, size device.Size) Plan
	// AfterRefusal returns what to release when a limit or the device has refused the segment.
	// If that does not help either, the allocator releases all that it can.
	AfterRefusal(Miss) Plan
}

// PoolConfig describes the pool that a policy is for.
type PoolConfig struct {
	Default     bool // It is the allocator's default pool.
	HostMemory  bool // It holds pinned host memory.
	NoSplit     bool
	Lockstep    bool
	Pages       bool        // The device and the pool's options allow pages.
	Granularity device.Size // The device maps multiples of this size.
}

// New returns the named policy for a pool.
func New(name settings.Policy, pool PoolConfig) Policy {
	switch name {
	case settings.TorchPolicy:
		return torch{pool}
	case settings.Tight:
		return lean{pool, tightParams}
	default:
		return lean{pool, leanParams}
	}
}

// segmentUnit returns the size that every segment is a multiple of.
func (p PoolConfig) segmentUnit() device.Size { return sizes.SegmentUnit.RoundUp(p.Granularity) }

// Traits is what the allocator must know of a policy outside a miss. It never changes.
type Traits struct {
	// Placer is the first state of each heap's placer. If FirstFit is false, no placer is asked, and large blocks take the best fit.
	Placer   Placer
	FirstFit bool
	// LeastRest is, for each size pool, the least that is split off a free block. A smaller rest stays in the block.
	LeastRest [sizes.Pools]device.Size
	// PollBeforeSearch has pending frees polled before every search, and not only after a miss.
	PollBeforeSearch bool
	// EventPerFree gives every pending free an event at once, so that none waits for later work.
	EventPerFree bool
	// ReleasesToLowerPeak offers the pool's idle segments to BeforeGrowth, whichever pool has missed.
	ReleasesToLowerPeak bool
	// ReleasesUnderPressure has them released when another pool has run out of memory, and by the allocator's EmptyCache.
	ReleasesUnderPressure bool
	// KeepsSmallSegment lets each heap keep the segment that its [SmallSegments] chooses.
	KeepsSmallSegment bool
	// Tunable says that PyTorch's settings apply.
	Tunable bool
	// Paging is for the heaps that have turned to pages.
	Paging Paging
}

// Request is a size that has been rounded.
type Request struct {
	Size     device.Size
	SizePool sizes.Pool
	// LeastRest is as in Traits, for this request.
	LeastRest device.Size
	// LargestFit is the largest free block that may serve the request.
	LargestFit device.Size
}

func newRequest(size device.Size, leastRest [sizes.Pools]device.Size) Request {
	size = sizes.Align(size)
	pool := sizes.PoolOf(size)
	return Request{Size: size, SizePool: pool, LeastRest: leastRest[pool], LargestFit: sizes.Unlimited}
}

// Miss is a request that its heap could not serve, and the state of the allocator.
type Miss struct {
	Request
	Bounds          Bounds      // These are from the heap's placer, and are zero unless the policy has FirstFit.
	SharedSize      device.Size // This is the size of a segment that holds several large blocks. It is from the placer too.
	BacklogTooLarge bool        // This is from the placer too, and is false unless the policy has FirstFit.
	HeapID, PoolID  uint64      // These identify the heap and the pool, as in [Idle].
	EmptyHeap       bool        // The heap has no segment.
	MayPage         bool        // The block is large, and its heap could turn to pages now.
	Paged           bool        // So it could, and it has.
	Ranges          Ranges
	Fragments       device.Size // These are the free bytes in the heap's large segments that are in use. It is zero unless the policy has FirstFit.
	Usage           Usage
	Budget          Budget
	Tuning          *settings.Torch

	// Surplus has the idle segments that may be released to keep the peak low, and Retained has the others.
	Surplus, Retained *IdleSet
	// Usable reports whether a plan may name a segment. It is false while a stream or a watcher prevents the segment's release.
	Usable func(Idle) bool
}

// Usage is the memory of the whole device.
type Usage struct {
	// Reserved is the bytes in segments. It counts those that are being mapped, and not those that are being released.
	Reserved device.Size
	// Peak is the most bytes that have been allocated at once.
	Peak device.Size
	// Limit is the allocator's limit, or [sizes.Unlimited].
	Limit device.Size
	// Attainable is the most that could be reserved: the limit, or what other processes have left of the device.
	Attainable device.Size
	// Headroom is how far the peak is below what is attainable, or the pool's peak below the pool's limit if that is less.
	Headroom device.Size
	// Room is how much more may be reserved under the allocator's limit and the pool's.
	Room device.Size

	// The remaining fields are for PyTorch's garbage collection.
	DefaultPool uint64
	Searches    uint64 // This is the default pool's count, as in [Idle].
	Capturing   bool
}

// Plan is what to do about a miss. The zero Plan is to map a segment and do nothing else.
type Plan struct {
	// TurnToPages says to put this and later large blocks of the heap in pages. The plan then names no segment.
	TurnToPages bool
	// TakeOver, unless it is nil, is another heap's segment that serves the request, so that none is mapped.
	TakeOver *Idle
	// Release is the segments to give back first.
	Release []Idle
	// OverBudget says that to map a segment, and do nothing else, would reserve more than the policy wants.
	OverBudget bool
	// AwaitBacklog says to wait for the heap's backlog first, although the budget has room. OverBudget implies that wait too.
	AwaitBacklog bool
	// Shortfall is the bytes that the policy wanted to release, and found no usable segments for.
	Shortfall device.Size
}

// Segments returns the idle segments that the plan names.
func (p Plan) Segments() []Idle {
	if p.TakeOver != nil {
		return []Idle{*p.TakeOver}
	}
	return p.Release
}
