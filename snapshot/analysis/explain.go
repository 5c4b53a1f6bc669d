package analysis

import (
	"context"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
)

// ExplainOptions are the choices for [Explain].
type ExplainOptions struct {
	// Device is an ordinal, or nil for the one that failed, or else the busiest.
	// With a Limit, the one with the most live memory comes before the busiest.
	Device *int
	// Limit is the most that may be reserved in the replays. If it is 0, it is inferred from the snapshot.
	// If the request that failed met its pool's own limit, Limit replaces that one.
	Limit device.Size
	// Request, if not 0, is the size of a request that failed just after the snapshot's last state. It is for
	// files that do not record the failure themselves. The answer says so if the request would not fail there.
	Request device.Size
	// Progress, if not nil, is told how many of the replays are done. Its calls do not overlap.
	Progress func(done, total int)
}

// Explain finds out why a device's last failed request ran out of memory. If none failed, it judges the trace by its
// peak, and looks for growth, retries and waste. It then replays the trace under other settings, to see what would have fitted.
//
// # Causes
//
// After a failure, the main cause is the one that the allocator's own error would give. Growth goes before it if the
// request would have fitted without the growth. Other causes follow if they account for a quarter of what was missing.
// With no failure, or beside a device that was surely full, waste counts from a fifth of the reserved memory and from 64 MiB.
//
// # The limit
//
// The limit is segalloc's own, or that of the request's pool, if the file records one. Otherwise, if the device
// had too little free for the request, it is what was reserved plus what was free. If the device had enough, there was a cap,
// which PyTorch does not record. The limit is then a range: from the most that was ever reserved, up to what the request would
// have made that. Retries and [ExplainOptions.Request] give such a range too. A file that shows none of these has no limit.
//
// With a range, a setting fits only if it does under the lower end. An [ExplainOptions.Limit] within the
// range is taken for the real limit, and so decides the cause too.
//
// # Replays
//
// Each replay runs the trace on a simulated device, up to and including the request that failed.
// Advice counts as replayed if the recorded settings fail there and the advised ones do not. With no failure, a setting is
// advised if it reserves a twentieth less, segalloc's plug-in if it reserves a tenth less, or either if it avoids the retries.
// A saving must be 64 MiB or more, and has a figure only if the replay of the recorded settings is within 2% of the recording.
// A line to paste keeps the program's other settings, and replaces those that tune placement.
//
//   - A step after the request that failed may need more, and a replay cannot show what a setting costs in time.
//   - PyTorch's allocator is replayed by the torch policy, and its expandable segments by a model, which leaves out
//     max_split_size_mb and roundup_power2_divisions. RMM's allocator is not replayed, so the log's own failure counts.
//   - garbage_collection_threshold is replayed only if it was recorded, and is never advised: its replays fit where PyTorch did not.
//   - The lean and tight policies are replayed with pages, and also without if the recorded settings have pages:False. If a
//     communicator has registered the file's segments and the file has no pages, no replay has any. A file does not show alloc.PoolPages.
//   - A trace that begins mid-run does not show how the cache got as it was. Its replays start with the blocks where they were, or
//     packed together if the program ran on lean or tight. That is a guess, so only advice to use pages or expandable segments counts as replayed.
//   - PyTorch's private pools, and pools that were paused, hold what they held in the recording.
//     segalloc's other pools are replayed with their limits, but not as lockstep or lent.
//   - The cache is emptied where the program seems to have done so, and not where the allocator did because it was short.
//   - The replays get a minute, and another for each million events; a note counts any that did not finish.
//     A trace with over 1,024 pairs of stream and pool, or over 16 TiB in use, is not replayed.
func Explain(ctx context.Context, snap *snapshot.Snapshot, o ExplainOptions) (*Explanation, error) {
	return analysis.Explain(ctx, snap, analysis.ExplainOptions(o))
}

// Explanation is the result of [Explain]: a Summary, with Findings, Trials and Advice. Its Sound method reports whether nothing is wrong.
type Explanation = analysis.Explanation

// Failure is the request that found no memory.
type Failure = analysis.Failure

// Finding is a Cause, the Bytes that it accounts for, and the Blocks to blame.
type Finding = analysis.Finding

// Culprit is a block that a finding names.
type Culprit = analysis.Culprit

// Trial is a replay under other settings: whether it Fits, and what it Needs.
type Trial = analysis.Trial

// Advice is something to try: a Message, a Setting to paste, and whether it was Replayed.
type Advice = analysis.Advice

// Cause is a kind of finding.
type Cause = analysis.Cause

const (
	// Full means that the live blocks leave no room, however they are placed.
	Full = analysis.Full
	// Pinned means that live blocks keep segments with free space from being released.
	// The finding names those blocks, unless the segments are made of pages.
	Pinned = analysis.Pinned
	// Stranded means that the free space is on other streams. segalloc's idle pages go to any stream, so they count as Idle.
	Stranded = analysis.Stranded
	// PendingFrees means that freed blocks wait for other streams, or that they
	// came free while the request waited, and PyTorch did not search its cache again.
	PendingFrees = analysis.PendingFrees
	// PrivatePools means that the free space is in graphs' pools, MemPools or other pools.
	PrivatePools = analysis.PrivatePools
	// Outside means that other processes or libraries have the memory. PyTorch's files show this only if it was taken during the trace.
	Outside = analysis.Outside

	// Idle means that whole segments or pages are cached and serve no request. PyTorch fails beside them when the request is
	// for a MemPool or a capture. With no failure, it is found only in a trace that is whole, or that allocates as much as was
	// ever live. A page of segalloc's from before the trace is taken to be of 2 MiB.
	Idle = analysis.Idle

	// Growth means that live memory rises from step to step, in one of three ways:
	//
	//   - A leak: one line has live blocks from three or more steps, up to the last, that make up 0.5% of the peak.
	//     If the steps are not known, it takes four even bursts over half the trace.
	//   - Garbage: one line's blocks from three or more steps, 10% of the peak, are freed with no allocation
	//     between them, and the program goes on. A list that is cleared looks the same.
	//   - Rising peaks: the peak rises through each sixth of the trace, by 10% in all.
	//
	// Only the 256 lines that hold the most are looked at. Blocks that stacks or annotations place within one forward pass
	// are never growth. Without either, blocks are grouped by size. The layers of one pass can then be taken for steps, which
	// the summary says, and a leak can be missed if it is short or if other long-lived blocks have its size.
	Growth = analysis.Growth

	// Retries means that no request failed, but some found room only after the allocator had flushed its cache. The finding's
	// bytes are the largest flush. A retry is a run of releases that has the stack of the request after it. Without stacks, a single
	// empty_cache() before a larger request looks like one. Retries are not looked for under lean, tight or
	// garbage_collection_threshold, which release memory of their own accord.
	Retries = analysis.Retries
)
