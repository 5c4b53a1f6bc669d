package stress

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
)

// The limit of each allocator. Its workers would like about twice as much.
const (
	leastLimit     = 96 * device.MiB
	limitPerWorker = 16 * device.MiB
	mostLimit      = device.GiB
)

// capabilities is what every device of a run can do.
type capabilities struct{ data, pins, evicts, aliases, captures bool }

// findCapabilities finds out what the devices can do, and so which activities must succeed.
func (r *run) findCapabilities() error {
	r.can = capabilities{true, true, true, true, true}
	r.limit = min(leastLimit+limitPerWorker*device.Size(r.Goroutines/len(r.Devices)), mostLimit)
	for rank, dev := range r.Devices {
		info := dev.Info()
		if err := r.try(dev); err != nil {
			return fmt.Errorf("%v: %w", info, err)
		}
		r.shared = r.shared || isGPU(dev) && slices.ContainsFunc(r.Devices[:rank], func(other device.Device) bool { return other.Info().UUID == info.UUID })
	}
	r.require(r.Faults, len(r.Devices))
	return nil
}

func isGPU(dev device.Device) bool { return dev.Info().UUID != [16]byte{} }

// try also makes a first fill and copy, which on a GPU may load code and wait for all other work.
func (r *run) try(dev device.Device) (err error) {
	info := dev.Info()
	available, err := dev.Available()
	if err != nil {
		return err
	}
	if r.limit = min(r.limit, available); r.limit < leastLimit {
		return fmt.Errorf("%w: %v is free, and a run needs %v", device.ErrOutOfMemory, available, leastLimit)
	}
	s, err := dev.NewStream()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.Close()) }()
	_, pins := dev.(device.Pinner)
	_, evicts := dev.(device.Pager)
	_, aliases := dev.(device.Aliaser)
	_, captures := s.(device.Capturer)
	r.can = capabilities{r.can.data && info.HoldsData, r.can.pins && pins, r.can.evicts && evicts, r.can.aliases && aliases, r.can.captures && captures}

	p, err := dev.Map(info.Granularity)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), r.Timeout)
	defer cancel()
	half := info.Granularity / 2
	err = errors.Join(s.Fill(p, 0, half), s.Copy(p.Add(half), p, half))
	if busy := s.Synchronize(ctx); busy != nil {
		return errors.Join(err, busy)
	}
	return errors.Join(err, dev.Unmap(p))
}
