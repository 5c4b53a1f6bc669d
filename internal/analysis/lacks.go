package analysis

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// lack is something that a snapshot holds only if it was asked for.
type lack int

const (
	lackTrace lack = iota
	lackStacks
)

// howToRecord says what the program must do for its next snapshot to hold what this one lacks.
// It is a clause without a full stop, as in "to record stacks, call ...".
func howToRecord(snap *snapshot.Snapshot, what lack) string {
	// A dump of ours without stacks does not show whether it is the plug-in's, so both ways are given.
	const onPlugIn = "; in PyTorch, call torch.cuda.memory._record_memory_history()"
	switch {
	case snap.Source == snapshot.RMM && what == lackStacks:
		return "an RMM log cannot hold stacks"
	case snap.Source == snapshot.RMM:
		return "to record a trace, turn on RMM's logging before the program allocates"
	case snap.Source == snapshot.MemoryTimeline && what == lackStacks:
		return "a memory timeline cannot hold stacks"
	case snap.Source == snapshot.Profiler && what == lackStacks:
		return "to record stacks, pass with_stack=True to torch.profiler.profile"
	case snap.Source == snapshot.Segalloc && what == lackStacks:
		return "to record stacks, set SEGALLOC_CONF=stacks:True, or open the allocator with alloc.WithStacks" + onPlugIn
	case snap.Source == snapshot.Segalloc:
		return "to record a trace, set SEGALLOC_CONF=history:100000, or call the allocator's RecordHistory" + onPlugIn
	case what == lackStacks:
		return `to record stacks, call torch.cuda.memory._record_memory_history(context="all") before the program allocates`
	}
	return `to record a trace, call torch.cuda.memory._record_memory_history(enabled="all") before the program allocates`
}

// ofPyTorchProgram reports whether the program was PyTorch's, on its own allocator or on the plug-in.
// The plug-in shows by the mark that the reader leaves among the other settings, or by Python's frames.
func ofPyTorchProgram(snap *snapshot.Snapshot, t *timeline.Timeline) bool {
	if snap.Source.Allocator() == snapshot.PyTorch || strings.Contains(string(snap.SettingsExtra), `"backend:segalloc`) {
		return true
	}
	return slices.ContainsFunc(t.Blocks, func(b timeline.Block) bool {
		return slices.ContainsFunc(b.Stack.Frames(), func(f trace.Frame) bool { return strings.HasSuffix(f.File, ".py") })
	})
}

// checkDevice refuses a nil snapshot, and an ordinal that is given and is not one of the snapshot's.
func checkDevice(snap *snapshot.Snapshot, ordinal *int) error {
	if snap == nil {
		return fmt.Errorf("%w: the snapshot is nil", device.ErrInvalid)
	}
	if ordinal == nil {
		return nil
	}
	have := timeline.Devices(snap)
	if slices.Contains(have, *ordinal) {
		return nil
	}
	if len(have) == 0 {
		return fmt.Errorf("%w: it has nothing of device %d, or of any other", ErrLacks, *ordinal)
	}
	return fmt.Errorf("%w: it has nothing of device %d, only of %s", ErrLacks, *ordinal, deviceList(have))
}

// deviceList returns "device 0" or "devices 0, 1".
func deviceList(ordinals []int) string {
	names := make([]string, len(ordinals))
	for i, d := range ordinals {
		names[i] = strconv.Itoa(d)
	}
	if len(names) == 1 {
		return "device " + names[0]
	}
	return "devices " + strings.Join(names, ", ")
}
