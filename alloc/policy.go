package alloc

import (
	"fmt"

	"github.com/segalloc/segalloc/device"
)

// Policy decides where blocks go, and when segments are given back.
type Policy uint8

const (
	// Lean reserves little more than the program's peak. Before it grows past the
	// most it has ever reserved, it gives idle segments back.
	Lean Policy = iota
	// Torch places blocks exactly as PyTorch's allocator does by default. It keeps
	// every segment until memory runs out or the cache is emptied.
	Torch
)

// String returns "lean" or "torch".
func (p Policy) String() string {
	switch p {
	case Lean:
		return "lean"
	case Torch:
		return "torch"
	default:
		return fmt.Sprintf("Policy(%d)", uint8(p))
	}
}

// ParsePolicy returns the policy with the given name.
func ParsePolicy(name string) (Policy, error) {
	for _, p := range []Policy{Lean, Torch} {
		if name == p.String() {
			return p, nil
		}
	}
	return 0, fmt.Errorf("%w: no policy %q: choose lean or torch", ErrInvalid, name)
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

	largestSmall  = device.MiB
	segmentUnit   = 2 * device.MiB
	sharedSegment = 20 * device.MiB // holds several blocks of middling size
)

// request is a size asked for, and what follows from it.
type request struct {
	size, rounded device.Size
	kind          kind
}

func newRequest(size device.Size) request {
	r := request{size: size, rounded: (size + alignment - 1) &^ (alignment - 1)}
	if r.rounded > largestSmall {
		r.kind = large
	}
	return r
}

// smallestSplit is the least surplus that is cut off a block rather than left in it.
func (p Policy) smallestSplit(k kind) device.Size {
	if p == Torch && k == large {
		return largestSmall + alignment
	}
	return alignment
}

// segmentSizes returns the size of segment to map for r, and the size to make
// do with when memory is short.
func (p Policy) segmentSizes(r request) (wanted, least device.Size) {
	least = r.rounded.RoundUp(segmentUnit)
	switch {
	case r.kind == small || r.rounded >= sharedSegment/2:
		return least, least
	case p == Torch:
		return sharedSegment, sharedSegment
	default:
		return (sharedSegment / r.rounded * r.rounded).RoundUp(segmentUnit), least
	}
}
