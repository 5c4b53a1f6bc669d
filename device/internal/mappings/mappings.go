// Package mappings keeps the books that every back end needs: what is mapped,
// and whether an argument is within it.
package mappings

import (
	"cmp"
	"fmt"
	"iter"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/extent"
)

// StandIn describes a device that stands in for a GPU. It has a GPU's
// granularity and, by default, room for anything recorded on one.
func StandIn(backend, name string, ordinal int, capacity device.Size) (device.Info, error) {
	if ordinal < 0 || capacity < 0 {
		return device.Info{}, fmt.Errorf("%s: %w: ordinal %d or capacity %d is negative", backend, device.ErrInvalid, ordinal, capacity)
	}
	return device.Info{
		Backend: backend, Ordinal: ordinal, Name: name,
		Capacity: cmp.Or(capacity, 512*device.GiB), Granularity: 2 * device.MiB,
	}, nil
}

// State says what memory is under a mapping.
type State uint8

// Only OnDevice counts towards a device's capacity.
const (
	OnDevice State = iota
	Evicted
	OnHost
	Imported // another device's memory
	states
)

// Entry is a mapping, with a value of the back end's.
type Entry[V any] struct {
	Start device.Ptr
	Size  device.Size
	State State
	Value V

	sharers *int // how many mappings in the table have this memory; nil until it has an alias
}

// Table records a device's mappings. The back end holds its own lock around each call.
type Table[V any] struct {
	info     device.Info
	entries  extent.Map[*Entry[V]]
	reserved extent.Map[struct{}]
	count    [states]int
	bytes    [states]device.Size
}

// New returns an empty table for a device.
func New[V any](info device.Info) Table[V] {
	return Table[V]{info: info, entries: extent.New[*Entry[V]](), reserved: extent.New[struct{}]()}
}

// Count returns the number of mappings in a state.
func (t *Table[V]) Count(s State) int { return t.count[s] }

// Bytes returns the size of all mappings in a state. Memory that has several mappings counts once.
func (t *Table[V]) Bytes(s State) device.Size { return t.bytes[s] }

// Left returns the capacity that is not in use.
func (t *Table[V]) Left() device.Size { return t.info.Capacity - t.bytes[OnDevice] }

// All yields the mappings in address order. The table must not change meanwhile.
func (t *Table[V]) All() iter.Seq[*Entry[V]] {
	return func(yield func(*Entry[V]) bool) {
		for e := range t.entries.All() {
			if !yield(e.Value) {
				return
			}
		}
	}
}

// CheckSize returns an error unless a mapping or a reservation can have this size.
func (t *Table[V]) CheckSize(size device.Size) error {
	if size <= 0 || size%t.info.Granularity != 0 {
		return fmt.Errorf("%v: %w: %d bytes is not a positive multiple of %v", t.info, device.ErrInvalid, size, t.info.Granularity)
	}
	return nil
}

// Admit returns an error unless a mapping of this size is well formed and fits.
func (t *Table[V]) Admit(size device.Size, s State) error {
	if err := t.CheckSize(size); err != nil {
		return err
	}
	if s == OnDevice && size > t.Left() {
		return fmt.Errorf("%v: %w: cannot map %v with %v left", t.info, device.ErrOutOfMemory, size, t.Left())
	}
	return nil
}

// Add records a mapping.
func (t *Table[V]) Add(e *Entry[V]) {
	t.entries.Put(e.Start, e.Size, e)
	t.count[e.State]++
	if e.sharers != nil {
		*e.sharers++
	}
	if !e.shared() {
		t.bytes[e.State] += e.Size
	}
}

// Remove forgets a mapping of the table.
func (t *Table[V]) Remove(e *Entry[V]) {
	t.entries.Delete(e.Start)
	t.count[e.State]--
	if !e.shared() {
		t.bytes[e.State] -= e.Size
	}
	if e.sharers != nil {
		*e.sharers--
	}
}

// Set changes the state of a mapping of the table. In its new state, it shares its memory with no other.
func (t *Table[V]) Set(e *Entry[V], s State) {
	if e.State == s {
		return
	}
	t.Remove(e)
	e.State, e.sharers = s, nil
	t.Add(e)
}

// Restore puts an evicted mapping back on the device, if it fits.
func (t *Table[V]) Restore(e *Entry[V]) error {
	if e.State != Evicted {
		return nil
	}
	if err := t.Admit(e.Size, OnDevice); err != nil {
		return err
	}
	t.Set(e, OnDevice)
	return nil
}

// At returns the mapping that starts at p: for OnHost one of host memory, and
// for OnDevice one of device memory, in any state.
func (t *Table[V]) At(p device.Ptr, side State) (*Entry[V], error) {
	if e, ok := t.entries.Get(p); ok && (e.Value.State == OnHost) == (side == OnHost) {
		return e.Value, nil
	}
	what := "device"
	if side == OnHost {
		what = "pinned host"
	}
	return nil, fmt.Errorf("%v: %w: no mapping of %s memory starts at %v", t.info, device.ErrInvalid, what, p)
}

// Pageable returns an error if the memory under e is not the device's to take away.
func (t *Table[V]) Pageable(e *Entry[V]) error {
	if e.State == Imported {
		return fmt.Errorf("%v: %w: %v is another device's memory", t.info, device.ErrInvalid, e.Start)
	}
	return nil
}

// Exportable returns the mapping that starts at p, if it has memory of its own.
func (t *Table[V]) Exportable(p device.Ptr) (*Entry[V], error) {
	if e, ok := t.entries.Get(p); ok && (e.Value.State == OnDevice || e.Value.State == OnHost) {
		return e.Value, nil
	}
	return nil, fmt.Errorf("%v: %w: no mapping that can be exported starts at %v", t.info, device.ErrInvalid, p)
}

// Sides returns the state in which the owner of h has its mapping, and that in which an importer does.
func Sides(h device.Handle) (owner, importer State) {
	if h.Host {
		return OnHost, OnHost
	}
	return OnDevice, Imported
}

// CheckCounter returns an error unless p and value suit a [device.Signaler].
func (t *Table[V]) CheckCounter(p device.Ptr, value uint64) error {
	if p%8 != 0 || value >= 1<<63 {
		return fmt.Errorf("%v: %w: a counter at %v cannot hold %d", t.info, device.ErrInvalid, p, value)
	}
	_, err := t.FindHost(p, 8)
	return err
}

// Find returns the mapping that holds p, if all n bytes at p have memory under them. They must lie in
// one mapping, or in neighbouring mappings of one reservation. An empty range is valid anywhere, and has no mapping.
func (t *Table[V]) Find(p device.Ptr, n device.Size) (*Entry[V], error) {
	if n == 0 {
		return nil, nil
	}
	if e, ok := t.entries.Covering(p, n); ok && e.Value.State != Evicted {
		return e.Value, nil
	}
	under := t.entries.Overlapping(p, n)
	if !t.covers(under, p, n) {
		return nil, fmt.Errorf("%v: %w: %d bytes at %v are not inside one mapping, or neighbours in one reservation", t.info, device.ErrInvalid, n, p)
	}
	for _, e := range under {
		if e.Value.State == Evicted {
			return nil, fmt.Errorf("%v: %w: %d bytes at %v are evicted", t.info, device.ErrInvalid, n, p)
		}
	}
	return under[0].Value, nil
}

// covers reports whether the mappings that overlap the n bytes at p leave no gap, and may be used as one.
func (t *Table[V]) covers(under []extent.Entry[*Entry[V]], p device.Ptr, n device.Size) bool {
	if _, ok := t.reserved.Covering(p, n); !ok && len(under) != 1 {
		return false
	}
	end := p
	for _, e := range under {
		if e.Start > end {
			return false
		}
		end = e.Start.Add(e.Size)
	}
	return device.Size(end-p) >= n
}

// FindHost is Find for host memory alone.
func (t *Table[V]) FindHost(p device.Ptr, n device.Size) (*Entry[V], error) {
	e, err := t.Find(p, n)
	if e != nil && e.State != OnHost {
		return nil, fmt.Errorf("%v: %w: %v is not pinned host memory", t.info, device.ErrInvalid, p)
	}
	return e, err
}

// IsHost reports whether all n bytes at p lie inside one mapping of host memory.
func (t *Table[V]) IsHost(p device.Ptr, n device.Size) bool {
	e, ok := t.entries.Covering(p, n)
	return ok && e.Value.State == OnHost
}

// CheckCopy returns an error unless both ranges are mapped and have memory.
func (t *Table[V]) CheckCopy(dst, src device.Ptr, n device.Size) error {
	if _, err := t.Find(dst, n); err != nil {
		return err
	}
	_, err := t.Find(src, n)
	return err
}
