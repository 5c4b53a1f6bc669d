package schema

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Bounds far above any real snapshot. They keep sums from overflowing, and
// a device's ordinal, which is an index into a list, from making a long one.
const (
	maxSize    = 1 << 56
	maxTotal   = 1 << 62
	maxOrdinal = 4095
	hostDevice = -1
)

// Sum adds up sizes, and fails before it would overflow.
type Sum device.Size

// Add adds a size, or says why no real file has it.
func (t *Sum) Add(size device.Size) error {
	switch {
	case size < 0:
		return fmt.Errorf("the size %d is negative", size)
	case size > maxSize:
		return fmt.Errorf("a size of %v is beyond any device", size)
	}
	if *t += Sum(size); *t > maxTotal {
		return fmt.Errorf("the sizes add up to more than %v", device.Size(maxTotal))
	}
	return nil
}

// Check says what is absurd about a snapshot. Both the reader and the writer refuse such a one.
func Check(snap *snapshot.Snapshot) error {
	var sum Sum
	for _, segments := range [][]snapshot.Segment{snap.Segments, snap.HostSegments} {
		for i := range segments {
			if err := checkSegment(&segments[i], &sum); err != nil {
				return fmt.Errorf("the segment at %v: %w", segments[i].Addr, err)
			}
		}
	}
	seen := map[int]bool{}
	for _, t := range snap.Traces {
		if err := checkOrdinal(t.Device, 0); err != nil {
			return fmt.Errorf("a trace: %w", err)
		}
		if seen[t.Device] {
			return fmt.Errorf("device %d has two traces", t.Device)
		}
		seen[t.Device] = true
		if err := cmp.Or(checkEvents(t.Events, &sum), checkRegistrations(t.Registrations, &sum), checkProfile(&t, &sum)); err != nil {
			return fmt.Errorf("device %d: %w", t.Device, err)
		}
	}
	for _, d := range snap.Devices {
		if err := checkOrdinal(d.Ordinal, 0); err != nil {
			return err
		}
		if min(d.Capacity, d.Limit) < 0 || slices.ContainsFunc(d.Pools, func(p snapshot.Pool) bool { return p.Limit < 0 }) {
			return fmt.Errorf("device %d has a negative capacity or limit", d.Ordinal)
		}
	}
	return checkEvents(snap.HostEvents, &sum)
}

func checkOrdinal(ordinal, least int) error {
	if ordinal < least || ordinal > maxOrdinal {
		return fmt.Errorf("the device ordinal %d is not between %d and %d", ordinal, least, maxOrdinal)
	}
	return nil
}

func checkSegment(seg *snapshot.Segment, sum *Sum) error {
	err := cmp.Or(checkOrdinal(seg.Device, hostDevice), sum.Add(seg.Size))
	for i := 0; i < len(seg.Blocks) && err == nil; i++ {
		err = cmp.Or(sum.Add(seg.Blocks[i].Size), sum.Add(seg.Blocks[i].Requested))
	}
	return err
}

func checkEvents(events []trace.Event, sum *Sum) error {
	for i := range events {
		e := &events[i]
		if e.Action == trace.OOM && e.Size >= 0 { // A failed request may be of any size.
			continue
		}
		if err := sum.Add(e.Size); err != nil {
			return fmt.Errorf("event %d: %w", i, err)
		}
	}
	return nil
}

func checkRegistrations(registrations []snapshot.Registration, sum *Sum) error {
	for i, r := range registrations {
		if err := sum.Add(r.Size); err != nil {
			return fmt.Errorf("registration %d: %w", i, err)
		}
		if r.Until != 0 && r.Until < r.From {
			return fmt.Errorf("registration %d ends before it begins", i)
		}
	}
	return nil
}

func checkProfile(t *snapshot.Trace, sum *Sum) error {
	for i := range t.Initial {
		if err := cmp.Or(sum.Add(t.Initial[i].Size), sum.Add(t.Initial[i].Requested)); err != nil {
			return fmt.Errorf("a block from before the trace: %w", err)
		}
	}
	for _, total := range t.Totals {
		if err := cmp.Or(new(Sum).Add(total.Allocated), new(Sum).Add(total.Reserved)); err != nil {
			return fmt.Errorf("a total: %w", err)
		}
	}
	return nil
}
