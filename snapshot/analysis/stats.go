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

// Summary is the result of [Stats]: the Usage of the whole snapshot, and its Devices.
type Summary = analysis.Summary

// DeviceSummary is one device's Usage, peaks, Pools, Streams and Registrations.
type DeviceSummary = analysis.DeviceSummary

// PoolSummary is one pool's Usage and Streams.
type PoolSummary = analysis.PoolSummary

// StreamSummary is one stream's Usage.
type StreamSummary = analysis.StreamSummary

// Usage is the bytes that are Reserved, Allocated, Pending and Cached.
type Usage = analysis.Usage

// Registration is the segments that one communicator holds.
type Registration = analysis.Registration
