// Package monitor stands between an allocator and its device, and between the hooks
// and their targets. It keeps its own records from the calls that pass, reports each
// call that breaks a rule, and makes calls fail or stall.
//
// A call that would crash the process, such as an unmap under running work, is
// reported and not passed on.
//
// Device.mu guards all that is known of one device. It is never held around a call to the device or to a target.
package monitor

import (
	"fmt"
	"sync"
	"sync/atomic"
)

// Kind is a kind of finding.
type Kind uint8

// The kinds.
const (
	Violation Kind = iota
	Corruption
	LeakedSegment
	LeakedRegistration
)

// Monitor is what the devices of one run share.
type Monitor struct {
	Faults *Faults
	// OnPage, if not nil, is told of each mapping that is made in a reservation.
	OnPage func(isAlias bool)
	report func(Kind, string)

	gate    sync.RWMutex // see Together
	barrier atomic.Pointer[barrier]
}

// New returns a monitor that tells report what it finds, on any goroutine and perhaps under a lock.
func New(faults *Faults, report func(Kind, string)) *Monitor {
	return &Monitor{Faults: faults, report: report}
}

func (d *Device) found(kind Kind, format string, args ...any) {
	d.report(kind, d.name+": "+fmt.Sprintf(format, args...))
}

// pass makes a driver call, unless it is made to fail.
func (mon *Monitor) pass(c call, f func() error) error {
	if err := mon.Faults.inject(c); err != nil {
		return err
	}
	return mon.gated(f)
}

func (mon *Monitor) gated(f func() error) error {
	mon.gate.RLock()
	defer mon.gate.RUnlock()
	return f()
}
