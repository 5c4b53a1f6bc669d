package alloc

import (
	"fmt"
	"time"

	"github.com/segalloc/segalloc/device"
)

// Defaults of [WithTimeout] and [WithPatience].
const (
	DefaultTimeout  = 30 * time.Second
	DefaultPatience = 50 * time.Millisecond
)

type config struct {
	policy   Policy
	limit    device.Size
	timeout  time.Duration
	patience time.Duration
	onOOM    func(*OOMError) bool
}

func (c config) validate() error {
	switch {
	case c.policy > Torch:
		return fmt.Errorf("alloc: %w: unknown policy %d", ErrInvalid, c.policy)
	case c.limit < 0:
		return fmt.Errorf("alloc: %w: limit %d is negative", ErrInvalid, c.limit)
	case c.timeout <= 0 || c.patience < 0:
		return fmt.Errorf("alloc: %w: timeout %v must be positive and patience %v not negative", ErrInvalid, c.timeout, c.patience)
	}
	return nil
}

// Option is a setting for [New].
type Option func(*config)

// WithPolicy chooses the placement policy. The default is [Lean].
func WithPolicy(p Policy) Option { return func(c *config) { c.policy = p } }

// WithLimit caps the bytes reserved from the device. Zero, the default, is no cap.
func WithLimit(limit device.Size) Option { return func(c *config) { c.limit = limit } }

// WithTimeout bounds each wait that a call cannot succeed without: for streams
// and watchers when memory has run out, in EmptyCache and in Close.
func WithTimeout(d time.Duration) Option { return func(c *config) { c.timeout = d } }

// WithPatience bounds a wait that only saves memory. When one runs out, the
// allocator grows instead, and for a while does not wait at all.
func WithPatience(d time.Duration) Option { return func(c *config) { c.patience = d } }

// WithOOMHandler sets a function to call before an allocation fails. It runs with
// no lock held, and may free blocks. If it returns true the request is tried
// again, for as long as each call is followed by a fall in allocated bytes.
func WithOOMHandler(f func(*OOMError) (retry bool)) Option { return func(c *config) { c.onOOM = f } }
