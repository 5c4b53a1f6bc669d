package cuda

import (
	"cmp"
	"fmt"

	"github.com/segalloc/segalloc/device"
)

// Bind implements [device.Binder]. Its f runs as one given to [Device.Do] does.
func (d *Device) Bind(f func(device.Orderer) error) error {
	return d.Do(func() error { return f(current{d}) })
}

// current is a device whose context is current on this thread.
type current struct{ *Device }

func (c current) Record(e device.Event, s device.Stream) error {
	return c.order("cuEventRecord", s, e, func(s device.StreamID, e eventID) result { return c.api.eventRecord(e, s) })
}

func (c current) Wait(s device.Stream, e device.Event) error {
	return c.order("cuStreamWaitEvent", s, e, func(s device.StreamID, e eventID) result { return c.api.streamWait(s, e, 0) })
}

func (c current) order(name string, s device.Stream, e device.Event, f func(device.StreamID, eventID) result) error {
	st, streamErr := c.ownStream(s)
	ev, eventErr := c.ownEvent(e)
	if streamErr != nil || eventErr != nil {
		return cmp.Or(streamErr, eventErr)
	}
	return ev.life.use("event", func() error {
		return st.life.use("stream", func() error { return c.api.check(name, f(st.id, ev.id)) })
	})
}

func (d *Device) ownStream(s device.Stream) (*stream, error) {
	if own, ok := s.(*stream); ok && own.dev == d {
		return own, nil
	}
	return nil, fmt.Errorf("%v: %w: stream of another device", d.info, device.ErrInvalid)
}
