package analysis

import (
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
)

// StatsOptions are the choices for [Stats].
type StatsOptions struct {
	// Device is an ordinal, or nil for all of them.
	Device *int
}

// Stats sums a snapshot up by device, pool and stream.
func Stats(snap *snapshot.Snapshot, o StatsOptions) (*Summary, error) {
	return analysis.Stats(snap, analysis.StatsOptions(o))
}

// The result of [Stats], and its parts.
type (
	Summary       = analysis.Summary       // the Usage of the whole snapshot, and its Devices
	DeviceSummary = analysis.DeviceSummary // one device's Usage, peaks, Pools, Streams and Registrations
	PoolSummary   = analysis.PoolSummary   // one pool's Usage and Streams
	StreamSummary = analysis.StreamSummary // one stream's Usage
	Usage         = analysis.Usage         // the bytes that are Reserved, Allocated, Pending and Cached
	Registration  = analysis.Registration  // the segments that one communicator holds
)
