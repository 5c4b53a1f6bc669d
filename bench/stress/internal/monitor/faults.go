package monitor

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/device"
)

var (
	// ErrInjected is matched by every failure that the monitor makes.
	ErrInjected = errors.New("injected failure")
	// ErrRefused is the injected failure of a registration or a deregistration.
	ErrRefused = fmt.Errorf("%w of a target", ErrInjected)
)

// Fault is a kind of failure or delay that the monitor injects.
type Fault uint8

// The faults.
const (
	DriverFailure Fault = iota
	DriverStall
	RegisterFailure
	DeregisterFailure
	TargetStall
)

// call is a kind of driver call. One in so many fails, and as many stall.
type call struct {
	name      string
	oneIn     int
	allocates bool // it can run out of memory
}

// Calls that are made often fail seldom, or no communicator would live to do anything.
var (
	callAvailable = call{"available", 20, false}
	callMap       = call{"map", 60, true}
	callUnmap     = call{"unmap", 60, false}
	callRestore   = call{"restore", 60, true}
	callAlias     = call{"alias", 60, true}
	callReserve   = call{"reserve", 20, true}
	callUnreserve = call{"unreserve", 20, false}
	callStream    = call{"making or closing a stream", 30, false}
	callEvent     = call{"making or closing an event", 1000, false}
	callOrder     = call{"record or wait", 1000, false}
	callBound     = call{"record or wait for a collective", 5000, false}
	callQuery     = call{"query", 5000, false}
	callSync      = call{"synchronize", 100, false}
	callCopy      = call{"copy", 1000, false}
	callGraph     = call{"graph call", 30, false}
)

const (
	shortStall = 3 * time.Millisecond
	longStall  = 150 * time.Millisecond // the hooks and the allocator give up some waits after 100 ms
)

// Faults decides which calls fail or stall. It starts switched off.
type Faults struct {
	On    atomic.Bool
	count func(Fault)

	mu     sync.Mutex
	random *rand.Rand
}

// NewFaults returns faults that follow from seed, and that are told to count as they are made.
func NewFaults(seed uint64, count func(Fault)) *Faults {
	return &Faults{count: count, random: rand.New(rand.NewPCG(seed, 0))}
}

func (f *Faults) intN(n int) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.random.IntN(n)
}

func (f *Faults) oneIn(n int) bool { return f.On.Load() && f.intN(n) == 0 }

func (f *Faults) stall(kind Fault, oneIn int) {
	if !f.oneIn(oneIn) {
		return
	}
	f.count(kind)
	if f.oneIn(50) {
		time.Sleep(longStall)
	} else {
		time.Sleep(time.Duration(f.intN(int(shortStall))))
	}
}

func (f *Faults) inject(c call) error {
	if f.stall(DriverStall, c.oneIn); !f.oneIn(c.oneIn) {
		return nil
	}
	f.count(DriverFailure)
	if c.allocates && f.oneIn(2) {
		return fmt.Errorf("%w of %s: %w", ErrInjected, c.name, device.ErrOutOfMemory)
	}
	return fmt.Errorf("%w of %s", ErrInjected, c.name)
}
