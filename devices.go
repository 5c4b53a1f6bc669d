package segalloc

import (
	"context"
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/fanout"
)

// Devices is several open devices, for a process that drives them all.
type Devices []*Memory

// OpenAll opens devices 0 to n-1, each with the same options. With n of 0 it
// opens every GPU, or one device of any other kind. If one fails, none stays open.
func OpenAll(backend Backend, n int, options ...alloc.Option) (Devices, error) {
	if n < 0 {
		return nil, fmt.Errorf("%w: %d devices", alloc.ErrInvalid, n)
	}
	var all Devices
	for len(all) < max(n, 1) {
		m, err := Open(backend, len(all), options...)
		if err != nil {
			return nil, errors.Join(err, all.Close())
		}
		all = append(all, m)
		if n == 0 && m.Device().Info().Backend == string(CUDA) {
			driver, err := cuda.Load()
			if err != nil {
				return nil, errors.Join(err, all.Close())
			}
			n = driver.Count()
		}
	}
	return all, nil
}

// Hooks returns each device's, to make a group of.
func (d Devices) Hooks() []*hooks.Hooks {
	all := make([]*hooks.Hooks, len(d))
	for i, m := range d {
		all[i] = m.Hooks
	}
	return all
}

// Close closes their communicators side by side, since ranks may wait for each other, and then the devices.
func (d Devices) Close() error {
	err := fanout.All(d.Hooks(), func(h *hooks.Hooks) error { return h.Close(context.Background()) })
	for _, m := range d {
		err = errors.Join(err, m.Close())
	}
	return err
}
