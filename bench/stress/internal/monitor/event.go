package monitor

import (
	"time"

	"github.com/segalloc/segalloc/device"
)

type event struct {
	dev    *Device
	inner  device.Event
	object *object
	at     position // guarded by Device.mu; replaced, never changed
}

// NewEvent implements [device.Device].
func (d *Device) NewEvent() (device.Event, error) {
	if err := d.Faults.inject(callEvent); err != nil {
		return nil, err
	}
	inner, err := d.inner.NewEvent()
	if err != nil {
		return nil, err
	}
	return &event{dev: d, inner: inner, object: d.opened("event")}, nil
}

func (e *event) position() position {
	e.dev.mu.Lock()
	defer e.dev.mu.Unlock()
	return e.at
}

func (e *event) Record(s device.Stream) error { return unbound.Record(e, s) }

func (e *event) Done() (bool, error) {
	if err := e.dev.Faults.inject(callQuery); err != nil {
		return false, err
	}
	at := e.position()
	if done, err := e.inner.Done(); !done || err != nil || time.Now().Before(at.notBefore) {
		return false, err
	}
	e.dev.reached(at)
	return true, nil
}

func (e *event) Close() error { return e.dev.close(e.object, callEvent, e.inner.Close) }

// orderer watches the two calls that a device may offer in a second, bound form.
type orderer struct {
	inner device.Orderer
	call  call
}

var unbound = orderer{plain{}, callOrder}

func (o orderer) Record(what device.Event, on device.Stream) error {
	e, s := what.(*event), on.(*Stream)
	at := s.position("has an event recorded")
	if err := e.dev.pass(o.call, func() error { return o.inner.Record(e.inner, s.inner) }); err != nil {
		return err
	}
	e.dev.mu.Lock()
	defer e.dev.mu.Unlock()
	e.at = at
	return nil
}

func (o orderer) Wait(on device.Stream, what device.Event) error {
	e, s := what.(*event), on.(*Stream)
	at := e.position()
	if err := e.dev.pass(o.call, func() error { return o.inner.Wait(s.inner, e.inner) }); err != nil {
		return err
	}
	e.dev.mu.Lock()
	defer e.dev.mu.Unlock()
	s.follow(at.clock)
	return nil
}

// plain makes those calls in their first form, which is not bound to a thread.
type plain struct{}

func (plain) Record(e device.Event, s device.Stream) error { return e.Record(s) }
func (plain) Wait(s device.Stream, e device.Event) error   { return s.Wait(e) }
