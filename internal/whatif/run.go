package whatif

import (
	"cmp"
	"context"
	"errors"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// Setup is an allocator to try.
type Setup struct {
	Policy alloc.Policy
	// Tuning is for the torch policy, but for its keys pages and leeway.
	Tuning Tuning
	// PyTorch makes the torch policy fail where PyTorch would: it does not search
	// its cache again after waiting for frees.
	PyTorch bool
	// Recorded says that the trace was made by this setup, on a device of the recorded size.
	Recorded bool
}

// Limit is the most that may be reserved. The zero Limit is none.
type Limit struct {
	Bytes device.Size
	// Cap says that it was set in the allocator. Otherwise the device had no more.
	Cap bool
}

// Outcome is the result of a run.
type Outcome struct {
	Fits         bool
	PeakReserved device.Size // up to the failure, if there is one
}

// allocator is what a script runs on. Its limit is 0 if there is none.
type allocator interface {
	// alloc returns false if there is no room, even after the cache has been emptied.
	alloc(o op) (bool, error)
	free(slot int32) error
	empty() error
	setLimit(device.Size) error
	reserved() device.Size
	// takePeak returns the most that has been reserved since the last call.
	takePeak() device.Size
	close() error
}

// Run replays the script from the state in which the trace began.
func (s *Script) Run(ctx context.Context, setup Setup, limit Limit) (out Outcome, err error) {
	r := runner{setup: setup, limit: limit.Bytes, limited: limit.Bytes > 0, waiting: map[int32]bool{}}
	if setup.Tuning.Expandable() && setup.PyTorch {
		r.allocator = newExpandable(s, setup.Tuning, limit)
	} else if r.allocator, err = newSimulated(s, setup, limit); err != nil {
		return out, err
	}
	defer func() { err = errors.Join(err, r.close()) }()
	if out.Fits, err = r.begin(ctx, s); out.Fits && err == nil {
		out.Fits, err = r.run(ctx, s.ops)
	}
	out.PeakReserved = max(r.peak, r.takePeak()+r.held)
	return out, err
}

// Least returns a limit, within 1% of the lowest, under which the script fits, given that it does under this one.
// A script can fail between two limits that it fits under, so a still lower one may exist.
func (s *Script) Least(ctx context.Context, setup Setup, fits Limit) (device.Size, error) {
	const steps = 100
	for low := s.Peak; fits.Bytes-low > max(fits.Bytes/steps, page); {
		try := Limit{min(low+(fits.Bytes-low)/2, 2*low+page).RoundUp(page / 2), fits.Cap}
		out, err := s.Run(ctx, setup, try)
		if err != nil {
			return 0, err
		}
		if out.Fits {
			fits = try
		} else {
			low = try.Bytes
		}
	}
	return fits.Bytes, nil
}

type runner struct {
	allocator
	setup   Setup
	limited bool
	limit   device.Size
	held    device.Size // by the fixed pools
	peak    device.Size
	// waiting has the slots whose frees wait for a stream: true until a shortage ends the wait.
	waiting map[int32]bool
	queue   []int32 // the same in order, and some that are done
}

// begin runs the calls that come before the trace, and then puts the limit on.
func (r *runner) begin(ctx context.Context, s *Script) (fits bool, err error) {
	if err = r.setLimit(0); err == nil {
		fits, err = r.run(ctx, s.start)
	}
	// With no limit the peaks are compared, and cache that earlier work left would count against every setup, or against one alone.
	if !r.limited {
		err = errors.Join(err, r.empty())
	}
	if fits && err == nil {
		fits, err = r.shift(0, s.extra)
	}
	r.peak = 0
	r.takePeak()
	return fits, err
}

func (r *runner) run(ctx context.Context, ops []op) (bool, error) {
	for _, o := range ops {
		if fits, err := r.step(o); !fits || err != nil || ctx.Err() != nil {
			return false, cmp.Or(err, ctx.Err())
		}
	}
	return true, nil
}

func (r *runner) step(o op) (fits bool, err error) {
	switch o.kind {
	case opAlloc:
		if fits, err = r.alloc(o); fits || err != nil {
			return fits, err
		}
		return r.retry(o)
	case opFree:
		if len(r.waiting) > 0 {
			waits, known := r.waiting[o.slot]
			delete(r.waiting, o.slot)
			if known && !waits {
				return true, nil
			}
		}
		return true, r.free(o.slot)
	case opDefer:
		r.waiting[o.slot] = true
		r.queue = append(r.queue, o.slot)
	case opEmpty:
		return true, r.empty()
	case opHold:
		return r.shift(o.size, 0)
	case opHoldBesideCache:
		// PyTorch keeps its cache while any private pool is in use. segalloc does so only during a capture.
		if r.limited && (r.setup.PyTorch || o.capturing) && r.reserved()+r.held+o.size > r.limit {
			return false, nil
		}
		return r.shift(o.size, 0)
	case opRoom:
		return r.shift(0, o.size)
	}
	return true, nil
}

// finishFrees ends every wait, and reports whether there was one.
func (r *runner) finishFrees() (some bool, err error) {
	for _, slot := range r.queue {
		if r.waiting[slot] {
			r.waiting[slot] = false
			some = true
			err = errors.Join(err, r.free(slot))
		}
	}
	r.queue = r.queue[:0]
	return some, errors.Join(err, r.empty())
}

func (r *runner) retry(o op) (bool, error) {
	if some, err := r.finishFrees(); !some || err != nil {
		return false, err
	}
	if r.setup.PyTorch && !r.setup.Tuning.Expandable() && r.limited && r.reserved()+SegmentFor(o.size) > r.limit-r.held {
		return false, nil
	}
	return r.alloc(o)
}

// shift changes what the fixed pools hold, and the limit.
func (r *runner) shift(held, room device.Size) (fits bool, err error) {
	r.peak = max(r.peak, r.takePeak()+r.held)
	r.limit += room
	left := r.limit - r.held - held
	if r.limited && r.reserved() > left {
		if _, err := r.finishFrees(); err != nil || r.reserved() > left {
			return false, err
		}
		r.takePeak()
	}
	r.held += held
	if !r.limited {
		return true, nil
	}
	return true, r.setLimit(max(left, 1))
}
