package alloc

import (
	"fmt"
	"slices"
	"sync/atomic"
)

const (
	pinHeld uint32 = iota
	pinReleased
	pinSpoiled
)

// Pin stands for work that uses blocks and that can fail, such as a collective.
// A pinned block may be freed, but is not reused until the pin is released.
type Pin struct {
	holder string
	owner  PinOwner
	state  atomic.Uint32
}

// NewPin returns a pin that errors will name by holder. When the allocator wants
// a block back it calls check, if not nil, with no heap locked: check should see
// whether the work has ended, without waiting and without calling the allocator,
// and if so call Release or Spoil.
func NewPin(holder string, check func()) *Pin {
	if check == nil {
		return &Pin{holder: holder}
	}
	return &Pin{holder: holder, owner: checkFunc(check)}
}

// PinOwner has the check that [NewPin] describes.
type PinOwner interface{ CheckPin() }

type checkFunc func()

func (f checkFunc) CheckPin() { f() }

// Init is NewPin for a zero Pin that is part of its owner, and so costs no allocation.
func (p *Pin) Init(holder string, owner PinOwner) {
	if p != nil {
		p.holder, p.owner = holder, owner
	}
}

// Release says that the work has ended well. Only the first Release or Spoil counts.
func (p *Pin) Release() { p.end(pinReleased) }

// Spoil says that the work has failed: this device is done with the blocks, but
// a peer may still write to them. Once freed they are never handed out again.
// Their segment is released when nothing else in it is in use.
func (p *Pin) Spoil() { p.end(pinSpoiled) }

func (p *Pin) end(state uint32) {
	if p != nil {
		p.state.CompareAndSwap(pinHeld, state)
	}
}

func (p *Pin) held() bool { return p.state.Load() == pinHeld }

func (p *Pin) failed() bool { return p.state.Load() == pinSpoiled }

// poll is held, after giving the owner a chance to let go.
func (p *Pin) poll() bool {
	if p.owner != nil && p.held() {
		p.owner.CheckPin()
	}
	return p.held()
}

// Pin puts a live block under p.
func (a *Allocator) Pin(b Block, p *Pin) error {
	if a.unmade() || p == nil {
		return fmt.Errorf("alloc: %w: nil allocator or pin", ErrInvalid)
	}
	return a.withUsableBlock(b, func(n *node) error {
		u := n.ensureUses()
		// A long-lived block sees many pins: forget those that have ended.
		for len(u.pins) > 0 && !u.pins[0].held() {
			u.spoiled = u.spoiled || u.pins[0].failed()
			u.pins[0], u.pins = nil, u.pins[1:]
		}
		u.pins = append(u.pins, p)
		return nil
	})
}

// failed reports whether failed work has used the block. It needs the heap's lock.
func (u *uses) failed() bool {
	return u.spoiled || slices.ContainsFunc(u.pins, (*Pin).failed) || slices.ContainsFunc(u.graphs, (*Pin).failed)
}
