package torchprof

import (
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

const bySizeNote = "the file has no addresses, so they are made up, and a free is matched with the newest block of its size"

// sizeMatcher builds a trace from calls that have a size and no address.
type sizeMatcher struct {
	*builder
	live  map[blockKind][]device.Ptr // oldest first
	spare map[device.Size][]device.Ptr
}

type blockKind struct {
	size  device.Size
	label string
}

func newSizeMatcher(b *builder) *sizeMatcher {
	return &sizeMatcher{builder: b, live: map[blockKind][]device.Ptr{}, spare: map[device.Size][]device.Ptr{}}
}

func (m *sizeMatcher) keep(kind blockKind, addr device.Ptr) {
	if _, known := m.live[kind]; !known {
		m.budget.Spend(3 * entryCost)
	}
	m.live[kind] = push(m.budget, m.live[kind], addr)
}

func pop[K comparable](lists map[K][]device.Ptr, key K) (addr device.Ptr, ok bool) {
	list := lists[key]
	if len(list) == 0 {
		return 0, false
	}
	lists[key] = list[:len(list)-1]
	return list[len(list)-1], true
}

func (m *sizeMatcher) preexisting(size device.Size, label string) {
	addr := m.newAddress(size)
	m.existed(addr, size, label)
	m.keep(blockKind{size, label}, addr)
}

// alloc reuses the address of a freed block where it can, so that a map of the blocks stays compact.
func (m *sizeMatcher) alloc(e trace.Event) {
	addr, reused := pop(m.spare, e.Size)
	if !reused {
		addr = m.newAddress(e.Size)
	}
	e.Addr = addr
	m.keep(blockKind{e.Size, e.Label}, addr)
	m.emit(trace.Alloc, e)
}

func (m *sizeMatcher) free(e trace.Event) {
	addr, found := m.take(e.Size, e.Label)
	if !found {
		addr = m.newAddress(e.Size)
		m.existed(addr, e.Size, e.Label)
	}
	m.spare[e.Size] = push(m.budget, m.spare[e.Size], addr)
	e.Addr = addr
	e.Label = ""
	m.emit(trace.FreeRequested, e)
	m.emit(trace.FreeCompleted, e)
}

// take removes the newest live block of a size. It prefers one with the label,
// but PyTorch may free a tensor under another category than it last gave it.
func (m *sizeMatcher) take(size device.Size, label string) (addr device.Ptr, found bool) {
	addr, found = pop(m.live, blockKind{size, label})
	for i := len(categories) - 1; i >= 0 && !found; i-- {
		addr, found = pop(m.live, blockKind{size, categories[i]})
	}
	return addr, found
}
