// Package replay reads recorded workloads and runs them on an allocator.
//
// A workload is the calls that a program made: allocations with their size and
// stream, frees, and the times that it emptied the cache. It comes from a
// snapshot with a trace, or from the CSV log of RMM's logging adaptor.
package replay

import (
	"bytes"
	_ "embed"
	"errors"
	"fmt"
	"io"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

// Kind is what an [Op] does.
type Kind uint8

// The kinds of operation.
const (
	Alloc Kind = iota
	Free
	EmptyCache
)

// Op is one call.
type Op struct {
	Kind   Kind
	Stream uint16 // for Alloc: an index below Workload.Streams, where 0 is the default stream
	Slot   uint32 // where the block is kept between its Alloc and its Free
	Size   device.Size
}

// Workload is a sequence of calls, and what the recording says about them.
type Workload struct {
	Ops            []Op
	Device         int // the ordinal of the recorded device
	Streams, Slots int
	Count          int         // allocations and frees
	PeakRequested  device.Size // the most bytes live at once
	// RecordedPeak is the most bytes that were reserved, and 0 if the recording does not say.
	// It leaves out cache that was idle when the recording began, and that its calls did not use.
	RecordedPeak device.Size
	// RecordedMaps counts the recording's segment_alloc and segment_map events, and
	// RecordedLateMaps those among them that the second half of Ops made.
	// Both are 0 if the recording does not say, as when segalloc's pages moved in it.
	RecordedMaps, RecordedLateMaps int
	// Notes says where the replay must differ from what the program did.
	Notes []string

	origins []origin // one for each of Ops, or none
}

// BusiestDevice asks for the device of a recording that ran out of memory, or else the one with the most events.
const BusiestDevice = -1

// ErrUnknownFormat means that a file is neither a snapshot nor a log.
var ErrUnknownFormat = snapfile.ErrUnknownFormat

// ErrNoTrace means that a sound file has no allocations or frees, or none of the device that was asked for.
var ErrNoTrace = errors.New("nothing to replay")

// Read reads the workload of one recorded device, from anything that [snapfile.Read] reads.
func Read(r io.Reader, ordinal int) (*Workload, error) {
	snap, err := snapfile.Read(r)
	if err != nil {
		return nil, err
	}
	return FromSnapshot(snap, ordinal)
}

// ReadFile is Read on a file. Its errors name the file.
func ReadFile(path string, ordinal int) (*Workload, error) {
	snap, err := snapfile.ReadFile(path)
	if err != nil {
		return nil, err
	}
	w, err := FromSnapshot(snap, ordinal)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return w, nil
}

// BundledName is the name of the recording that [Bundled] returns.
const BundledName = "resnet50-multiscale.pickle.gz"

//go:embed resnet50-multiscale.pickle.gz
var bundled []byte

// Bundled returns 24 steps of ResNet-50 training at varying resolution, as PyTorch 2.11 ran them on an H200.
func Bundled() (*Workload, error) { return Read(bytes.NewReader(bundled), BusiestDevice) }
