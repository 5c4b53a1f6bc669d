package analysis_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/analysis"
)

// runUntilItFails allocates and frees at random, on two streams and in two pools, with frees that wait and memory that others take.
func runUntilItFails(t *testing.T, r *rand.Rand) (*program, *alloc.OOMError) {
	p := newProgram(t, alloc.WithPolicy(anyOf(r, alloc.Lean, alloc.Tight, alloc.Torch)), alloc.WithLimit(anyOf(r, 0, 1500*device.MiB)))
	if lost := anyOf[device.Size](r, 0, 0, 300, 900); lost > 0 {
		p.lose(lost)
	}
	streams := []*alloc.Stream{nil, anyOf(r, nil, p.stream())}
	lockstep := p.pool("lockstep", alloc.Lockstep())
	pools := []*alloc.Pool{p.DefaultPool(), anyOf(r, p.DefaultPool(), p.pool("other"), lockstep)}
	stuck := p.stream()
	t.Cleanup(stuck.Raw().(*sim.Stream).Hold())
	waits := r.IntN(3) == 0 && pools[1] != lockstep
	largest := anyOf(r, 60, 300, 900)

	var live []alloc.Block
	for {
		if len(live) > 0 && r.IntN(9) < 4 {
			i := r.IntN(len(live))
			if waits && r.IntN(4) == 0 {
				require.NoError(t, p.RecordStream(live[i], stuck))
			}
			p.give(live[i])
			live = slices.Delete(live, i, i+1)
			continue
		}
		b, err := anyOf(r, pools...).Alloc(device.Size(1+r.IntN(largest))*device.MiB, anyOf(r, streams...))
		if failure, ok := errors.AsType[*alloc.OOMError](err); ok {
			return p, failure
		}
		require.NoError(t, err)
		live = append(live, b)
	}
}

func TestTheErrorAndExplainGiveOneReason(t *testing.T) {
	analysis.SetReplayTimeout(t, time.Nanosecond) // The replays have no say in the cause.
	causes := map[alloc.Reason][]analysis.Cause{
		alloc.Full:           {analysis.Full},
		alloc.Fragmented:     {analysis.Pinned, analysis.Stranded, analysis.Idle},
		alloc.PendingFrees:   {analysis.PendingFrees, analysis.Idle},
		alloc.OtherPools:     {analysis.PrivatePools},
		alloc.OtherProcesses: {analysis.Outside},
	}
	seen := map[alloc.Reason]bool{}
	for seed := range uint64(120) {
		p, failure := runUntilItFails(t, rand.New(rand.NewPCG(seed, 0)))
		e := p.explain()
		found := slices.DeleteFunc(causesOf(e), func(c analysis.Cause) bool { return c == analysis.Growth })
		require.NotEmpty(t, found, "seed %d: %v\n%v", seed, failure, e)
		assert.Contains(t, causes[failure.Reason], found[0], "seed %d: %v\n%v", seed, failure, e)
		seen[failure.Reason] = true
	}
	assert.Len(t, seen, len(causes))
}
