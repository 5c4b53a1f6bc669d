package cudevice

import (
	"errors"
	"fmt"
	"slices"
	"sort"

	"gorgonia.org/cu"

	"github.com/segalloc/segalloc/device"
)

// granularity is the size of a GPU's pages. cuMemAlloc promises an alignment of 256 bytes only.
const granularity = 2 * device.MiB

type mapping struct {
	start device.Ptr
	size  device.Size
	base  cu.DevicePtr // what cuMemAlloc returned: start, unless it was padded
}

// Available implements [device.Device]. It leaves out what Unmap has set aside.
func (d *Device) Available() (free device.Size, err error) {
	err = d.Do(func() error {
		n, _, err := cu.MemInfo()
		free = device.Size(n)
		return check("cuMemGetInfo", err)
	})
	return free, err
}

// Map implements [device.Device]. If it needs memory that Unmap has set aside,
// it waits up to ten seconds for the work that is enqueued.
func (d *Device) Map(size device.Size) (p device.Ptr, err error) {
	err = d.Do(func() error {
		switch {
		case size <= 0 || size%granularity != 0:
			return invalid("%d bytes are not a positive multiple of %v", size, granularity)
		case size > d.info.Capacity:
			return fmt.Errorf("cudevice: %w: %v is more than the GPU has", device.ErrOutOfMemory, size)
		}
		m, err := d.allocate(size)
		if errors.Is(err, device.ErrOutOfMemory) {
			if reclaimErr := d.reclaim(); reclaimErr != nil {
				return errors.Join(err, reclaimErr)
			}
			m, err = d.allocate(size)
		}
		if err != nil {
			return err
		}
		if !d.enter(m) {
			return errors.Join(errDeviceClosed, free(m.base))
		}
		p = m.start
		return nil
	})
	return p, err
}

// allocate pads its requests once the driver has shown that it does not align them. It needs the context.
func (d *Device) allocate(size device.Size) (mapping, error) {
	d.mu.Lock()
	request := size
	if d.pad {
		request += granularity
	}
	d.mu.Unlock()
	base, err := cu.MemAlloc(int64(request))
	if err != nil {
		return mapping{}, check("cuMemAlloc", err)
	}
	start := device.Ptr(device.Size(base).RoundUp(granularity))
	if start == device.Ptr(base) || request > size {
		return mapping{start, size, base}, nil
	}
	d.mu.Lock()
	d.pad = true
	d.mu.Unlock()
	if err := d.freeOrDefer(base); err != nil {
		return mapping{}, err
	}
	return d.allocate(size)
}

// after returns the index of the first mapping that starts after p. It needs d.mu.
func (d *Device) after(p device.Ptr) int {
	return sort.Search(len(d.mappings), func(i int) bool { return d.mappings[i].start > p })
}

// enter lists m, unless Close has swept the list.
func (d *Device) enter(m mapping) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.closed {
		d.mappings = slices.Insert(d.mappings, d.after(m.start), m)
	}
	return !d.closed
}

// Unmap implements [device.Device].
func (d *Device) Unmap(p device.Ptr) error {
	return d.Do(func() error {
		d.mu.Lock()
		i := d.after(p) - 1
		if i < 0 || d.mappings[i].start != p {
			d.mu.Unlock()
			return invalid("no mapping starts at %v", p)
		}
		m := d.mappings[i]
		d.mappings = slices.Delete(d.mappings, i, i+1)
		d.mu.Unlock()
		err := d.freeOrDefer(m.base)
		if err != nil {
			d.enter(m)
		}
		return err
	})
}

// checkRanges refuses n bytes at any of the addresses that are not inside one mapping.
// The driver would accept padding, and memory that is set aside.
func (d *Device) checkRanges(n device.Size, starts ...device.Ptr) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, p := range starts {
		i := d.after(p) - 1
		if n < 0 || i < 0 || p >= d.mappings[i].end() || n > device.Size(d.mappings[i].end()-p) {
			return invalid("%d bytes at %v are not inside one mapping", n, p)
		}
	}
	return nil
}

func (m mapping) end() device.Ptr { return m.start.Add(m.size) }
