package segalloc

import (
	"cmp"
	"fmt"
	"log/slog"
	"slices"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/format/schema"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Dump writes a snapshot to a file, which appears whole or not at all. It is a pickle in PyTorch's
// schema, or JSON if path ends in .json; a further .gz has it gzipped. For other ways, see package snapshot/dump.
func (m *Memory) Dump(path string) error { return Devices{m}.Dump(path) }

// Snapshot returns one snapshot of all the devices. Each is seen at one moment, one after another.
// A snapshot has one settings string: that of the first device that has any.
func (d Devices) Snapshot() *snapshot.Snapshot {
	all := &snapshot.Snapshot{Source: snapshot.Segalloc}
	for _, m := range d {
		one := m.Snapshot()
		all.Devices = append(all.Devices, one.Devices...)
		all.Segments = append(all.Segments, one.Segments...)
		all.Traces = append(all.Traces, one.Traces...)
		all.HostSegments = append(all.HostSegments, one.HostSegments...)
		all.HostEvents = append(all.HostEvents, one.HostEvents...)
		all.Settings = cmp.Or(all.Settings, one.Settings)
	}
	slices.SortStableFunc(all.Devices, func(x, y snapshot.Device) int { return cmp.Compare(x.Ordinal, y.Ordinal) })
	slices.SortStableFunc(all.Segments, func(x, y snapshot.Segment) int { return cmp.Compare(x.Device, y.Device) })
	slices.SortStableFunc(all.Traces, func(x, y snapshot.Trace) int { return cmp.Compare(x.Device, y.Device) })
	slices.SortStableFunc(all.HostSegments, func(x, y snapshot.Segment) int { return cmp.Compare(x.Addr, y.Addr) })
	slices.SortStableFunc(all.HostEvents, func(x, y trace.Event) int { return cmp.Compare(x.UnixMicro, y.UnixMicro) })
	return all
}

// Dump is [Memory.Dump] with one snapshot of all the devices.
func (d Devices) Dump(path string) error {
	snap := d.Snapshot()
	if len(snap.Devices) == 0 {
		return fmt.Errorf("segalloc: %w: no device to dump; see Open", alloc.ErrInvalid)
	}
	return schema.WriteFile(path, snap)
}

// ObserveOOM is [alloc.Allocator.ObserveOOM] on each device. A snapshot is of the one that failed.
func (d Devices) ObserveOOM(f func(e *alloc.OOMError, take func() *snapshot.Snapshot)) (cancel func()) {
	cancels := make([]func(), len(d))
	for i, m := range d {
		cancels[i] = m.ObserveOOM(f)
	}
	return func() {
		for _, cancel := range cancels {
			cancel()
		}
	}
}

// Logger returns the first device's logger, or one that discards if there is no device.
func (d Devices) Logger() *slog.Logger {
	if len(d) == 0 {
		return slog.New(slog.DiscardHandler)
	}
	return d[0].Logger()
}
