package alloc

import (
	"fmt"

	"github.com/segalloc/segalloc/device"
)

// Policy decides where blocks go, and when segments are given back.
type Policy uint8

const (
	// Lean reserves little more than the program's peak. It keeps long-lived blocks out
	// of large segments, and gives idle segments back before it grows. It spends some
	// memory to stop that in a loop of fixed shapes, and where it holds the device up.
	Lean Policy = iota
	// Torch places blocks exactly as PyTorch's allocator does by default. It keeps
	// every segment until memory runs out or the cache is emptied.
	Torch
	// Tight reserves the least, and pays for it with driver calls.
	Tight
)

func (p Policy) valid() bool { return p <= Tight }

// String returns "lean", "tight" or "torch".
func (p Policy) String() string {
	switch p {
	case Lean:
		return "lean"
	case Torch:
		return "torch"
	case Tight:
		return "tight"
	default:
		return fmt.Sprintf("Policy(%d)", uint8(p))
	}
}

// ParsePolicy returns the policy with the given name.
func ParsePolicy(name string) (Policy, error) {
	p, err := parsePolicy(name)
	if err != nil {
		return 0, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	return p, nil
}

func parsePolicy(name string) (Policy, error) {
	for p := Lean; p.valid(); p++ {
		if name == p.String() {
			return p, nil
		}
	}
	return 0, fmt.Errorf("no policy %.40q: choose lean, tight or torch", name)
}

// kind keeps small and large blocks in separate segments.
type kind uint8

const (
	small kind = iota
	large
	kinds
)

// These sizes are PyTorch's.
const (
	alignmentBits             = 9
	alignment     device.Size = 1 << alignmentBits
	maxRequest    device.Size = 1 << 60 // from here on, sums of sizes could overflow

	largestSmall     = device.MiB
	segmentUnit      = 2 * device.MiB
	sharedSegment    = 20 * device.MiB // holds several blocks of middling size
	smallestUnshared = 10 * device.MiB
)

// Lean and Tight map middling blocks several to a segment, of about this size.
const (
	leanSpan    = 16 * device.MiB
	tightSpan   = 8 * device.MiB
	longestSpan = 64 * device.MiB
)

// request is a size asked for, and what follows from it.
type request struct {
	size, rounded device.Size
	kind          kind
}

// newRequest is for a block that must have room for padded bytes.
func newRequest(size, padded device.Size) request {
	r := request{size: size, rounded: (padded + alignment - 1) &^ (alignment - 1)}
	if r.rounded > largestSmall {
		r.kind = large
	}
	return r
}

// smallestSplit is the least surplus that is cut off a block rather than left in it.
func (p *Pool) smallestSplit(k kind) device.Size {
	switch {
	case p.noSplit:
		return unlimited
	case p.policy == Torch && k == large:
		return largestSmall + alignment
	}
	return alignment
}

// segmentSizes returns the size of segment to map, and the size to make do with when memory is short.
func (m *miss) segmentSizes() (wanted, least device.Size) {
	h := m.heap
	least = m.rounded.RoundUp(h.unit)
	switch {
	case m.kind == small || h.policy == Torch && m.rounded >= smallestUnshared:
		return least, least
	case h.policy == Torch:
		least = m.torch.largeSegment().RoundUp(m.info.Granularity)
		return least, least
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if wanted = h.segmentFor(m.rounded); h.pool.lockstep {
		return wanted, wanted
	}
	return wanted, least
}
