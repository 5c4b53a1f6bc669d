package cudevice

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"gorgonia.org/cu"

	"github.com/segalloc/segalloc/device"
)

const sweepEvery = 5 * time.Millisecond

// reclaimTimeout bounds Map's wait for memory that is set aside.
var reclaimTimeout = 10 * time.Second

func free(p cu.DevicePtr) error { return check("cuMemFree", cu.MemFree(p)) }

// freeOrDefer frees p now if that would not wait, and otherwise sets it aside. It needs the context.
//
// To call cuMemFree on another goroutine would not do. It may hold up other threads'
// calls while it waits, and the busy stream may need one of those in order to finish.
func (d *Device) freeOrDefer(p cu.DevicePtr) error {
	if d.idle() || !d.deferFree(p) {
		return free(p)
	}
	return nil
}

// deferFree reports false if Close has swept the list.
func (d *Device) deferFree(p cu.DevicePtr) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return false
	}
	d.deferredFrees = append(d.deferredFrees, p)
	if !d.sweeping {
		d.sweeping = true
		time.AfterFunc(sweepEvery, d.sweep)
	}
	return true
}

// sweep frees what is set aside if the streams are idle, and comes back while any is left.
// After an error it stops, and Map or Close meets the error again.
func (d *Device) sweep() {
	err := d.Do(func() error {
		if !d.idle() {
			return nil
		}
		return d.freeDeferred()
	})
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.sweeping = err == nil && len(d.deferredFrees) > 0; d.sweeping {
		time.AfterFunc(sweepEvery, d.sweep)
	}
}

// freeDeferred keeps what it fails to free. It needs the context.
func (d *Device) freeDeferred() error {
	d.freeing.Lock()
	defer d.freeing.Unlock()
	d.mu.Lock()
	list := slices.Clone(d.deferredFrees)
	d.mu.Unlock()
	for _, p := range list {
		if err := free(p); err != nil {
			return err
		}
		d.mu.Lock()
		d.deferredFrees = d.deferredFrees[1:]
		d.mu.Unlock()
	}
	return nil
}

// reclaim frees what is set aside, once the work enqueued so far has shown that it is
// not stuck. It does not ask for idle streams, which a busy program never has. It needs the context.
func (d *Device) reclaim() error {
	d.mu.Lock()
	none, streams := len(d.deferredFrees) == 0, slices.Collect(maps.Keys(d.streams))
	d.mu.Unlock()
	if none {
		return nil
	}
	ctx, cancel := context.WithTimeoutCause(context.Background(), reclaimTimeout,
		fmt.Errorf("cudevice: unmapped memory cannot be freed: a stream is still busy after %v", reclaimTimeout))
	defer cancel()
	for _, s := range streams {
		if err := s.Synchronize(ctx); err != nil && !errors.Is(err, device.ErrClosed) {
			return err
		}
	}
	if err := await(ctx, func() (bool, error) { return d.closedStreamsDone(), nil }); err != nil {
		return err
	}
	return d.freeDeferred()
}

// idle reports whether none of the streams of d has work left. One that has crashed has none. It needs the context.
func (d *Device) idle() bool {
	d.mu.Lock()
	streams := slices.Collect(maps.Keys(d.streams))
	d.mu.Unlock()
	return !slices.ContainsFunc(streams, (*stream).busy) && d.closedStreamsDone()
}

// closedStreamsDone reports whether closed streams have finished, and forgets those that have.
func (d *Device) closedStreamsDone() bool {
	d.mu.Lock()
	finalEvents := slices.Clone(d.finalEvents)
	d.mu.Unlock()
	for _, e := range finalEvents {
		if done, err := e.Done(); !done && err == nil {
			return false
		}
		_ = e.Close() // fails only on a device that has crashed or closed
		d.mu.Lock()
		d.finalEvents = slices.DeleteFunc(d.finalEvents, func(other *event) bool { return other == e })
		d.mu.Unlock()
	}
	return true
}
