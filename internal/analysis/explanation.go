package analysis

import (
	"slices"

	"github.com/segalloc/segalloc/device"
)

// Explanation says why one device ran out of memory, or what wastes it, and what would help.
type Explanation struct {
	Device int `json:"device"`
	// Summary is the answer in a sentence or two.
	Summary string `json:"summary"`
	// Failure is the last request that failed, and nil if none did, or if [ExplainOptions.Request] would not.
	Failure *Failure `json:"failure,omitempty"`
	// Moment is the number of events before the state that the figures and findings describe.
	// One more than the trace has means the snapshot itself.
	Moment int `json:"moment"`

	Reserved  device.Size `json:"reserved_bytes"`
	Allocated device.Size `json:"allocated_bytes"`
	Pending   device.Size `json:"pending_bytes"`
	// PeakAllocated is the most that was live at any moment that the file shows.
	PeakAllocated device.Size `json:"peak_allocated_bytes"`
	// Limit is the most that could be reserved, and 0 if nothing says. LimitBasis says how it is known.
	// If only a range is known, Limit is its lower end, and the limit was under LimitBelow.
	Limit      device.Size `json:"limit_bytes"`
	LimitBelow device.Size `json:"limit_below_bytes,omitempty"`
	LimitBasis string      `json:"limit_basis,omitempty"`

	Findings []Finding `json:"findings"` // the main cause first; none if nothing is wrong
	Trials   []Trial   `json:"trials"`
	Advice   []Advice  `json:"advice"` // the best first
	Notes    []string  `json:"notes,omitempty"`

	// mayNotFit says that the recording reserved more than a limit that was given, and that no replay shows whether less would do.
	mayNotFit bool
}

// Sound reports whether nothing is wrong: no request failed or might under the limit, and there is no finding.
func (e *Explanation) Sound() bool {
	return e.Failure == nil && len(e.Findings) == 0 && !e.wouldFail() && !e.mayNotFit
}

// wouldFail reports whether the recorded settings run out under a limit that was given. Under
// the one that they ran under, the recording knows better than the replay.
func (e *Explanation) wouldFail() bool {
	return e.LimitBasis == basisGiven && slices.ContainsFunc(e.Trials, func(t Trial) bool { return t.AsRecorded && !t.Fits })
}

// Failure is a request that found no memory.
type Failure struct {
	Event      int             `json:"event"` // its index in the trace; -1 for [ExplainOptions.Request]
	Requested  device.Size     `json:"requested_bytes"`
	Stream     device.StreamID `json:"stream"`
	DeviceFree device.Size     `json:"device_free_bytes"`
	Site       string          `json:"site,omitempty"`
}

// Cause is a kind of finding.
type Cause string

// The causes.
const (
	Full         Cause = "full"          // live blocks leave no room, however they are placed
	Pinned       Cause = "pinned"        // live blocks keep segments with free space from being released
	Stranded     Cause = "stranded"      // the cache is on streams that cannot use it
	PendingFrees Cause = "pending-frees" // freed blocks wait for other streams
	PrivatePools Cause = "private-pools" // pools hold cache that nothing else can use
	Growth       Cause = "growth"        // live memory rises from step to step
	Idle         Cause = "idle"          // whole segments are cached, and serve no request
	Retries      Cause = "retries"       // requests found no room until the cache had been flushed
	Outside      Cause = "outside"       // other processes or libraries have the memory
)

// Finding is one cause.
type Finding struct {
	Cause   Cause       `json:"cause"`
	Bytes   device.Size `json:"bytes"` // that it accounts for
	Message string      `json:"message"`
	// Details has a line for each of the main culprits: blocks, streams, pools or sites.
	Details []string `json:"details,omitempty"`
	// Blocks lists the blocks to blame, the worst first, if there are particular ones.
	Blocks []Culprit `json:"blocks,omitempty"`
}

// Culprit is a block that a finding names.
type Culprit struct {
	Addr        device.Ptr  `json:"address"`
	Size        device.Size `json:"size"`
	SegmentAddr device.Ptr  `json:"segment_address"`
	SegmentSize device.Size `json:"segment_size"`
	Site        string      `json:"site,omitempty"`
}

// Trial is a replay of the trace, with the request that failed, under other settings.
type Trial struct {
	// Name is for people, as in "PyTorch, max_split_size_mb:128".
	Name string `json:"name"`
	// Allocator is "pytorch" or "segalloc", and Conf its settings string.
	Allocator    string      `json:"allocator"`
	Conf         string      `json:"conf"`
	AsRecorded   bool        `json:"as_recorded"`
	Fits         bool        `json:"fits"`
	PeakReserved device.Size `json:"peak_reserved_bytes"` // up to the failure, if it does not fit
	// Needs is the lowest limit, to 1%, under which it was seen to fit. It is 0 if there
	// is no limit, or if it fits under none that the program can have had.
	Needs device.Size `json:"needs_bytes,omitempty"`
	// NoRetriesFrom is the lowest limit under which it never has to flush its cache. It is 0 unless [Retries] is among the findings.
	NoRetriesFrom device.Size `json:"no_retries_from_bytes,omitempty"`
}

// Advice is something to try.
type Advice struct {
	Message string `json:"message"`
	// Setting, if not empty, is a line to paste, such as PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128.
	// For the PyTorch plug-in it is a whole command, in which train.py stands for the user's script.
	Setting string `json:"setting,omitempty"`
	// Replayed is true if a trial showed it to work, and false if it is only inferred.
	Replayed bool `json:"replayed"`
}
