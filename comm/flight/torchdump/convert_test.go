package torchdump_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm/flight/torchdump"
	"github.com/segalloc/segalloc/device"
)

// world returns the dumps of a default group that has finished some all-reduces.
func world(size, finished int) (dumps []*dump) {
	members := make([]int, size)
	for rank := range members {
		members[rank] = rank
	}
	for range size {
		d := new(dump).addGroup("0", "default_pg", members...)
		for range finished {
			d.call("0", completed, 4, "all_reduce")
		}
		dumps = append(dumps, d)
	}
	return dumps
}

// absentRank returns four dumps, in which all but one rank wait.
func absentRank(absent int) []*dump {
	dumps := world(4, 2)
	for rank, d := range dumps {
		if rank != absent {
			d.call("0", scheduled, 4, "all_reduce")
		}
	}
	return dumps
}

func TestTheRankIsFoundInTheName(t *testing.T) {
	for _, pattern := range []string{
		"nccl_trace_rank_%d", "comm_lib_trace_rank_%d.gz", "run3/%d", "trace_node0_%d.json", "rank_1_%d", "rank%02d_host1.pkl",
		"rank%d_20270102.pickle", "step2/rank_%d/trace.pkl",
	} {
		var files []*torchdump.File
		for rank, d := range absentRank(2) {
			files = append(files, read(t, d.json(t), fmt.Sprintf(pattern, rank)))
		}
		assert.Equal(t, "absent [2]", causes(report(t, files...)), pattern)
	}
}

func TestAFileWithNoRankInItsName(t *testing.T) {
	dumps := world(2, 1)
	for _, name := range []string{"run1/dump", "rank_2", "rank_99999999999999999999"} {
		_, _, err := torchdump.Convert(read(t, dumps[0].json(t), name))
		assert.ErrorContains(t, err, name+" is left out: its name does not end in the number of a rank")
	}
	dumps[1].call("0", scheduled, 4, "recv 1<-0")
	r := report(t, read(t, dumps[1].json(t), "standard input"), read(t, dumps[0].json(t), "rank_0"))
	assert.Equal(t, "unmatched [0]", causes(r), "a transfer's title gives the rank")
}

func TestDumpsWithoutCalls(t *testing.T) {
	convert := func(dumps ...*dump) error {
		var files []*torchdump.File
		for rank, d := range dumps {
			d.Entries = nil
			files = append(files, read(t, d.json(t), fmt.Sprint(rank)))
		}
		_, _, err := torchdump.Convert(files...)
		return err
	}
	assert.ErrorIs(t, convert(world(2, 0)...), torchdump.ErrNoCalls, "the recorder was off")
	assert.ErrorIs(t, convert(absentRank(1)...), torchdump.ErrNoCalls, "the entries were left out")
	assert.NoError(t, convert(world(2, 3)...), "an idle job, with onlyActive")
	_, _, err := torchdump.Convert(nil)
	assert.ErrorIs(t, err, device.ErrInvalid)
}

func TestARankThatNeverUsedTheGroup(t *testing.T) {
	dumps := world(3, 1)
	dumps[0].addGroup("1", "undefined", 0, 2).call("1", scheduled, 4, "broadcast")
	assert.Contains(t, analyze(t, dumps...).String(), `absent: rank 2 (group rank 1) never arrived at broadcast #1 of group "1"`)
}

func TestACollectiveOfAnUnknownKind(t *testing.T) {
	dumps := world(2, 1)
	dumps[0].call("0", scheduled, 4, "all_shuffle_oop")
	assert.Contains(t, analyze(t, dumps...).String(), "rank 1 never arrived at all-shuffle-oop #2")
}

func TestGroupsThatShareAName(t *testing.T) {
	dumps := world(4, 1)
	for rank, d := range dumps {
		d.addGroup("1", "split", rank%2, rank%2+2)
		if rank != 3 {
			d.call("1", []string{completed, scheduled}[rank%2], 4+rank%2, "all_reduce")
		}
	}
	assert.Equal(t, "absent [3]", causes(analyze(t, dumps...)))
}

func TestGroupsWhoseRanksAreNotListed(t *testing.T) {
	dumps := absentRank(1)
	for _, d := range dumps {
		d.Config["0"] = groupConfig{Ranks: "[]"}
	}
	assert.Equal(t, "absent [1]", causes(analyze(t, dumps...)))
}

// The idle rank has no entries with onlyActive. Only pg_status shows that it has finished what the other seems to wait in.
func TestTheStatusOfAGroupWithoutEntries(t *testing.T) {
	for _, names := range [][2]string{{"9", "10"}, {"f3a", "0c1"}} {
		dumps := world(2, 1)
		for rank, d := range dumps {
			d.addGroup(names[0], "data", 0, 1).call(names[0], completed, 4, "all_reduce")
			d.addGroup(names[1], "tensor", 0, 1).call(names[1], completed, 4, "all_reduce")
			d.call(names[1], []string{completed, scheduled}[rank], 4, "all_reduce")
		}
		dumps[1].call("0", scheduled, 4, "all_reduce")
		dumps[0].keepActive()
		dumps[1].keepActive()
		r := analyze(t, dumps...)
		require.NotEmpty(t, r.Findings)
		assert.Contains(t, r.String(), "rank 1 did not finish it: it ended only on rank 0", names)
	}
}

func TestAHealthyJobThatIsStillRunning(t *testing.T) {
	dumps := world(2, 2)
	dumps[0].call("0", completed, 4, "all_reduce")
	dumps[1].call("0", scheduled, 4, "all_reduce")
	r := analyze(t, dumps...)
	assert.Empty(t, r.Findings)
	assert.Contains(t, r.String(), "the last calls of rank 1 were not seen to end")

	dumps[0].call("0", completed, 4, "all_reduce").call("0", scheduled, 4, "all_reduce")
	r = analyze(t, dumps...)
	assert.Empty(t, r.Findings)
	assert.Contains(t, r.String(), "the job was running: rank 0 finished all-reduce #4")
}

func TestCallsThatATimeoutEnded(t *testing.T) {
	for name, end := range map[string]func(*entry){
		"retired": func(e *entry) { e.Retired = true },
		"aborted": func(e *entry) {
			e.State = completed
			e.Ended = e.Created + int64(time.Minute)
		},
	} {
		dumps := absentRank(3)
		for _, d := range dumps[:3] {
			end(&d.Entries[2])
		}
		assert.Equal(t, "absent [3]", causes(analyze(t, dumps...)), name)
	}
}

func TestAFileThatAnEarlierRunLeft(t *testing.T) {
	for _, finished := range []int{1, 7} {
		dumps := absentRank(1)
		dumps[1] = world(4, finished)[1]
		for i := range dumps[1].Entries {
			dumps[1].Entries[i].Created -= int64(time.Hour)
			dumps[1].Entries[i].Ended -= int64(time.Hour)
		}
		r := analyze(t, dumps...)
		assert.Equal(t, "no-dump [1]", causes(r))
		assert.Contains(t, r.String(), "nccl_trace_rank_1 is left out: it was written long before")
	}
}

func TestAGroupThatWasMadeAgain(t *testing.T) {
	dumps := world(2, 3)
	for _, d := range dumps {
		d.addGroup("0", "default_pg", 0, 1).call("0", completed, 8, "broadcast")
	}
	dumps[0].call("0", scheduled, 4, "all_reduce")
	assert.Contains(t, analyze(t, dumps...).String(), "absent: rank 1 never arrived at all-reduce #2")
}

// Up to PyTorch 2.5, a batch of transfers raised the count of collectives on the ranks that had one.
func TestBatchesThatCountAsCollectives(t *testing.T) {
	for _, ring := range []int{100, 4} {
		dumps := world(3, 5)
		for rank, title := range []string{"send 0->1", "recv 1<-0"} {
			dumps[rank].counts["0"].Collectives++
			dumps[rank].record("0", scheduled, 4, title)
			dumps[rank].record("0", completed, 0, "coalesced")
		}
		for _, d := range dumps {
			d.call("0", completed, 8, "all_reduce")
		}
		dumps[0].call("0", scheduled, 16, "all_reduce")
		dumps[2].call("0", scheduled, 16, "all_reduce")
		for _, d := range dumps {
			d.keepLast(ring)
		}
		assert.Equal(t, "absent [1]", causes(analyze(t, dumps...)), ring)
	}
}

func TestTheEndsOfATransferDisagree(t *testing.T) {
	for _, ring := range []int{100, 2} {
		dumps := world(2, 3)
		dumps[0].call("0", scheduled, 8, "send 0->1").keepLast(ring)
		dumps[1].call("0", scheduled, 4, "recv 1<-0").keepLast(ring)
		assert.Contains(t, analyze(t, dumps...).String(), "rank 0 sends 32 B, and rank 1 expects 16 B", ring)
	}
}

func TestTransfersWithoutPeers(t *testing.T) {
	dumps := world(2, 1)
	dumps[0].call("0", scheduled, 4, "send")
	assert.Equal(t, "unmatched [1]", causes(analyze(t, dumps...)), "a group of two has only one peer")
	dumps = world(3, 1)
	dumps[0].call("0", scheduled, 4, "send")
	assert.Equal(t, []string{"transfers of rank 0 are left out, as their peers are not known"}, analyze(t, dumps...).Notes)
}

func TestAllToAllsOfUnequalShares(t *testing.T) {
	stuck := func(sizes ...int) string {
		dumps := world(len(sizes), 1)
		for rank, d := range dumps {
			d.call("0", scheduled, sizes[rank], "all_to_all")
		}
		return causes(analyze(t, dumps...))
	}
	assert.Equal(t, "stalled []", stuck(3, 4, 5))
	assert.Equal(t, "mismatch [1]", stuck(3, 6, 3))
}

func TestARingThatHoldsOnlyUnfinishedCalls(t *testing.T) {
	dumps := absentRank(2)
	dumps[0].call("0", scheduled, 4, "all_reduce").keepLast(1)
	r := analyze(t, dumps...)
	assert.Equal(t, "absent [2]", causes(r))
	assert.Contains(t, r.String(), "no finished call is left in the ring of rank 0")
}

func BenchmarkAJobOf256Ranks(b *testing.B) {
	var texts [][]byte
	for rank, d := range world(256, 1999) {
		if rank != 7 {
			d.call("0", scheduled, 4, "all_reduce")
		}
		texts = append(texts, d.json(b))
	}
	for b.Loop() {
		var files []*torchdump.File
		for rank, text := range texts {
			files = append(files, read(b, text, fmt.Sprint(rank)))
		}
		require.Equal(b, "absent [7]", causes(report(b, files...)))
	}
}
