package cuda

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/device"
)

// graph is a CUgraph and its executable.
type graph struct {
	dev  *Device
	id   graphID
	exec execID // zero once destroyed
	life lifetime
}

// BeginCapture uses the relaxed mode, the only one that any thread may end.
func (s *stream) BeginCapture() error {
	if s == s.dev.defaultStream {
		return fmt.Errorf("%v: %w: the default stream cannot be captured", s.dev.info, device.ErrInvalid)
	}
	if err := s.dev.checkGraphs(); err != nil {
		return err
	}
	return s.call("cuStreamBeginCapture", func() result { return s.dev.api.beginCapture(s.id, captureRelaxed) })
}

func (s *stream) EndCapture() (device.Graph, error) {
	g, a := &graph{dev: s.dev}, s.dev.api
	if err := s.call("cuStreamEndCapture", func() result { return a.endCapture(s.id, &g.id) }); err != nil {
		return nil, err
	}
	if err := g.instantiate(); err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}

func (g *graph) instantiate() error {
	if err := g.dev.checkGraphs(); err != nil {
		return err
	}
	var exec execID
	err := g.dev.call("cuGraphInstantiate", func() result { return g.dev.api.instantiate(&exec, g.id, 0) })
	if err == nil {
		g.exec = exec
	}
	return err
}

func (d *Device) checkGraphs() error {
	if d.api.instantiate == nil {
		return fmt.Errorf("%v: %w: graphs need a driver for CUDA 11.4 or later", d.info, errors.ErrUnsupported)
	}
	return nil
}

// capturing reports whether s is in a capture, whoever began it.
func (s *stream) capturing() (bool, error) {
	if s == s.dev.defaultStream {
		return false, nil
	}
	var status captureStatus
	err := s.call("cuStreamIsCapturing", func() result { return s.dev.api.isCapturing(s.id, &status) })
	return status != notCapturing, err
}

// Launch blocks in the driver if the graph copies from host memory to host memory.
func (g *graph) Launch(s device.Stream) error {
	st, ok := s.(*stream)
	if !ok || st.dev != g.dev {
		return fmt.Errorf("%v: %w: stream of another device", g.dev.info, device.ErrInvalid)
	}
	return g.life.use("graph", func() error {
		if g.exec == 0 {
			return fmt.Errorf("%v: graph is partly %w", g.dev.info, device.ErrClosed)
		}
		return st.call("cuGraphLaunch", func() result { return g.dev.api.graphLaunch(g.exec, st.id) })
	})
}

// Close destroys both objects, since either keeps alive what NCCL attached to the capture.
// When it fails, it may be called again.
func (g *graph) Close() error {
	return g.life.end(func() error {
		if g.exec != 0 {
			if err := g.dev.call("cuGraphExecDestroy", func() result { return g.dev.api.execDestroy(g.exec) }); err != nil {
				return err
			}
			g.exec = 0
		}
		return g.dev.call("cuGraphDestroy", func() result { return g.dev.api.graphDestroy(g.id) })
	})
}
