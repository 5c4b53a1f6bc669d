package cuda

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/device"
)

// WrapStream returns a stream for a CUstream or cudaStream_t that was made
// elsewhere, in this GPU's primary context. Closing it leaves the original alive.
//
// CU_STREAM_PER_THREAD is refused, since it names another stream on each thread.
func (d *Device) WrapStream(id device.StreamID) (device.Stream, error) {
	switch id {
	case 0, streamLegacy:
		return d.defaultStream, nil
	case streamPerThread:
		return nil, fmt.Errorf("%v: %w: CU_STREAM_PER_THREAD changes as a goroutine changes threads; create a stream", d.info, device.ErrInvalid)
	}
	var c contextID
	if err := d.call("cuStreamGetCtx", func() result { return d.api.streamContext(id, &c) }); err != nil {
		return nil, err
	}
	if c != d.context {
		return nil, fmt.Errorf("%v: %w: stream %#x is not in this GPU's primary context", d.info, device.ErrInvalid, id)
	}
	return &stream{dev: d, id: id}, nil
}

// Inspect implements [device.Interop]. An older driver than CUDA 12.0's cannot tell a stream
// from a destroyed one that had its handle, so there the error matches [errors.ErrUnsupported].
//
// It may come before every allocation, so it does not make the context current. A stream that was created knows its own.
func (d *Device) Inspect(id device.StreamID) (state device.StreamState, err error) {
	if id <= streamPerThread {
		return state, nil
	}
	if !d.enter() {
		return state, d.closedError()
	}
	state, _, err = d.inspect(id)
	if leaveErr := d.leave(); err == nil {
		err = leaveErr
	}
	return state, err
}

func (d *Device) inspect(id device.StreamID) (device.StreamState, graphID, error) {
	if d.api.streamInfo == nil {
		return device.StreamState{}, 0, fmt.Errorf("%v: %w: another library's streams need a driver for CUDA 12.0 or later", d.info, errors.ErrUnsupported)
	}
	info, call, r := d.api.streamInfo(id)
	if r != success {
		return device.StreamState{}, 0, d.api.check(call, r)
	}
	state := device.StreamState{Serial: info.serial}
	if info.status != notCapturing {
		state.Capture = info.capture + 1 // The driver does not promise that its numbers are above zero.
	}
	return state, info.graph, nil
}

// Idle implements [device.Interop].
func (d *Device) Idle(id device.StreamID) (idle bool, err error) {
	err = d.call("cuStreamQuery", func() result {
		r := d.api.streamQuery(id)
		if idle = r == success; r == errNotReady {
			return success
		}
		return r
	})
	return idle, err
}

// AfterGraph implements [device.Interop]. It gives the graph a user object, whose destructor calls f.
func (d *Device) AfterGraph(id device.StreamID, f func()) error {
	if f == nil {
		return errNoFunction
	}
	if err := d.checkGraphs(); err != nil {
		return err
	}
	return d.Do(func() error {
		_, graph, err := d.inspect(id)
		if err != nil {
			return err
		}
		if graph == 0 {
			return fmt.Errorf("%v: %w: stream %#x is not in a capture, or its capture is broken", d.info, device.ErrInvalid, id)
		}
		var object objectID
		callback, key := newCallback(func() { go f() })
		if r := d.api.objectCreate(&object, key, callback, 1, objectNoDestructorSync); r != success {
			cancelCallback(key)
			return d.api.check("cuUserObjectCreate", r)
		}
		if r := d.api.graphRetain(graph, object, 1, objectMove); r != success {
			cancelCallback(key)
			return errors.Join(d.api.check("cuGraphRetainUserObject", r), d.api.check("cuUserObjectRelease", d.api.objectRelease(object, 1)))
		}
		return nil
	})
}

// Synchronize implements [device.Interop].
func (d *Device) Synchronize() error { return d.call("cuCtxSynchronize", d.api.contextSync) }
