package memcheck

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/device"
)

// mostReports bounds the reports that are kept until they are taken. One faulty kernel can cause millions.
const mostReports = 100

// Reporter is a [Checker] that turns its findings into errors, logs them, and keeps them until they are taken.
type Reporter[T any] struct {
	*Checker[T]
	toError func(*Finding[T]) error
	log     func(error)
	reports []error // The checker's lock guards them.

	checkingLive atomic.Bool
}

// NewReporter returns a reporter that calls toError under the checker's lock, and log without it.
func NewReporter[T any](dev device.Device, timeout time.Duration, toError func(*Finding[T]) error, log func(error)) *Reporter[T] {
	return &Reporter[T]{Checker: New[T](dev, timeout), toError: toError, log: log}
}

func (r *Reporter[T]) report(f *Finding[T]) {
	if err := r.toError(f); len(r.reports) < mostReports {
		r.reports = append(r.reports, err)
	}
}

// Run moves the freed blocks on, leaves at most keep in quarantine, and calls f while the checker touches no memory.
func (r *Reporter[T]) Run(keep int, f func()) {
	for _, err := range r.advance(keep, f) {
		r.log(err)
	}
}

// advance is the part of Run that holds the lock. It returns the new reports.
func (r *Reporter[T]) advance(keep int, f func()) []error {
	r.Lock()
	defer r.Unlock()
	known := len(r.reports)
	r.Advance(keep, r.report)
	f()
	return slices.Clone(r.reports[known:])
}

// CheckLive empties the quarantine, and reads the guards of the blocks that live returns. It fills again those that were
// hit, so that each overrun is reported once. The lock is held from before the call to live, so none of the blocks is reused,
// provided that each one that is freed while [Reporter.MayTouchLive] is true goes through the checker.
func (r *Reporter[T]) CheckLive(live func() []Block[T]) {
	r.Run(0, func() {
		r.checkingLive.Store(true)
		defer r.checkingLive.Store(false)
		for _, b := range live() {
			finding := r.CheckGuard(b)
			if finding == nil {
				continue
			}
			r.report(finding)
			if err := r.WriteGuard(b); err != nil {
				r.report(&Finding[T]{Block: b, Err: err})
			}
		}
	})
}

// MayTouchLive reports whether the checker may yet read or fill the guard of a live block,
// because CheckLive has listed it or because the wait for a fill has failed. It takes no lock.
func (r *Reporter[T]) MayTouchLive() bool { return r.checkingLive.Load() || r.writing.Load() }

// RewriteGuards fills the guards of the blocks that live returns, which it calls as CheckLive does.
func (r *Reporter[T]) RewriteGuards(live func() []Block[T]) error {
	r.Lock()
	defer r.Unlock()
	for _, b := range live() {
		if err := r.WriteGuard(b); err != nil {
			return err
		}
	}
	return nil
}

// TakeReports returns what has been found since the last call.
func (r *Reporter[T]) TakeReports() []error {
	r.Lock()
	defer r.Unlock()
	reports := r.reports
	r.reports = nil
	return reports
}
