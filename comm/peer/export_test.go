package peer

import (
	"context"
	"testing"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// Group is what MapOver needs of a communicator.
type Group = group

func MapOver(ctx context.Context, g Group, block alloc.Block, options ...Option) (*Buffer, error) {
	return mapOver(ctx, g, block, options)
}

// At has a rank pose as being on a machine and in a process.
func At(machine, process string) Option {
	return func(c *config) { c.machine, c.process = machine, process }
}

// WaitForNoticeWithoutLimit keeps a slow machine from ending the wait after a failure. A test calls it before it maps a buffer.
func WaitForNoticeWithoutLimit(t *testing.T) {
	old := noticeWait
	noticeWait = time.Hour
	t.Cleanup(func() { noticeWait = old })
}

// SkipReady takes the ready step out of b's copies.
func (b *Buffer) SkipReady() { b.skipReady = true }

// StallCopies has stall enqueue work that stands for the rest of each copy to a rank.
func (b *Buffer) StallCopies(to int, stall func(device.Stream)) {
	b.signaler = stalling{b.signaler, b.page.address(&b.page.pairs[to].done), func() { stall(b.stream.Raw()) }}
}

type stalling struct {
	device.Signaler
	done  device.Ptr
	stall func()
}

func (s stalling) Signal(p device.Ptr, value uint64) error {
	if p == s.done {
		s.stall()
	}
	return s.Signaler.Signal(p, value)
}

// Signals returns a count of the signals that b enqueues from now on.
func (b *Buffer) Signals() *int {
	c := &counting{Signaler: b.signaler}
	b.signaler = c
	return &c.n
}

type counting struct {
	device.Signaler
	n int
}

func (c *counting) Signal(p device.Ptr, value uint64) error {
	c.n++
	return c.Signaler.Signal(p, value)
}

// DirectOffers returns how many ranks are offering memory directly.
func DirectOffers() (n int) {
	for range directHandles.Range {
		n++
	}
	return n
}

// Verdict returns what the detector would say now, so that a test can wait for streams to get as far as they will.
func (b *Buffer) Verdict() Stage {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.unfinished) > 0 {
		if stuck := b.diagnose(b.unfinished[0]); stuck != nil {
			return stuck.Stage
		}
	}
	return 0
}

// Age adds d to the time for which the oldest permute has been that.
func (b *Buffer) Age(d time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.unfinished[0].since = b.unfinished[0].since.Add(-d)
}

// AllHaveFailed reports whether a failed buffer's stream need be held no longer.
func (b *Buffer) AllHaveFailed() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.allHaveFailed()
}
