// Package graphexec keeps the device's side of a captured graph: the executable graph, its launches, and what it depends on.
//
// A graph that holds collectives depends on their communicator in both directions. A launch must
// fail once the communicator has failed, and the communicator cannot end while the graph exists.
// So a graph can be destroyed from any goroutine, also while it is being captured or launched.
package graphexec

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/device"
)

// Exec is safe for concurrent use, and holds its lock around no call. The zero Exec has no graph yet.
type Exec struct {
	mu           sync.Mutex
	graph        device.Graph
	destroying   bool // The graph takes no more launches.
	destroyed    bool
	launching    int                             // This many calls to Launch have not returned.
	launches     map[*fence.Timeline]fence.Point // It has the last launch on each stream.
	requirements []func() error
}

// Capture runs record inside the device's capture, and keeps the graph. It ends the capture even if record panics.
// It fails if a requirement does, or if Destroy has been called meanwhile. Destroy must then be called again.
func (x *Exec) Capture(capturer device.Capturer, record func() error) (err error) {
	if err := capturer.BeginCapture(); err != nil {
		return err
	}
	defer func() {
		graph, endErr := capturer.EndCapture()
		x.mu.Lock()
		x.graph = graph
		destroying := x.destroying
		x.mu.Unlock()
		if err = errors.Join(err, endErr); err == nil {
			err = x.CheckRequirements()
		}
		if err == nil && destroying {
			err = device.ErrClosed
		}
	}()
	return record()
}

// Require has launches fail from the moment that check does.
func (x *Exec) Require(check func() error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.requirements = append(x.requirements, check)
}

// CheckRequirements returns the failure of a requirement.
func (x *Exec) CheckRequirements() error {
	x.mu.Lock()
	requirements := x.requirements
	x.mu.Unlock()
	for _, check := range requirements {
		if err := check(); err != nil {
			return err
		}
	}
	return nil
}

// Launch enqueues the graph on a stream with the given timeline, after the last launch in order, unless a requirement or allowed returns an error.
func (x *Exec) Launch(stream device.Stream, timeline *fence.Timeline, order *Order, allowed func() error) (err error) {
	x.mu.Lock()
	graph, destroying := x.graph, x.destroying
	x.launching++
	x.mu.Unlock()
	enqueued := false
	defer func() {
		x.mu.Lock()
		defer x.mu.Unlock()
		x.launching--
		if enqueued {
			x.addLaunch(timeline.Now())
		}
	}()
	switch err := errors.Join(x.CheckRequirements(), allowed()); {
	case err != nil:
		return err
	case destroying:
		return device.ErrClosed
	case graph == nil:
		return fmt.Errorf("%w: only a graph that Capture has returned can be launched here", device.ErrInvalid)
	}
	enqueued, err = order.launch(x, graph, stream, timeline)
	return err
}

func (x *Exec) addLaunch(end fence.Point) {
	if x.launches == nil {
		x.launches = map[*fence.Timeline]fence.Point{}
	}
	maps.DeleteFunc(x.launches, func(_ *fence.Timeline, p fence.Point) bool { return p.Passed() })
	x.launches[end.Timeline()] = end
}

// PollLaunches records in found the launches that have not finished.
func (x *Exec) PollLaunches(found *wait.Blockers) {
	x.mu.Lock()
	launches := slices.Collect(maps.Values(x.launches))
	found.Waiting = found.Waiting || x.launching > 0
	x.mu.Unlock()
	for _, launch := range launches {
		launch.Poll(found)
	}
}

// Busy reports, without waiting, whether a launch may not have finished.
func (x *Exec) Busy() bool {
	var found wait.Blockers
	x.PollLaunches(&found)
	return found.Waiting || found.Failure != nil
}

// Destroy destroys the device's graph without waiting for its launches. After an error it can be called again.
func (x *Exec) Destroy() error {
	x.mu.Lock()
	graph := x.graph
	x.destroying = true
	x.mu.Unlock()
	if graph == nil {
		return nil
	}
	if err := fence.UnlessFault(graph.Close()); err != nil {
		return fmt.Errorf("destroying the device's graph: %w", err)
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	x.destroyed = true
	return nil
}

// Destroyed reports whether Destroy has destroyed a graph.
func (x *Exec) Destroyed() bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.destroyed
}
