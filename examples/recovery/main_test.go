package main

import (
	"context"
	"fmt"
	"log"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/examples/internal/exampletest"
	"github.com/segalloc/segalloc/examples/internal/group"
	"github.com/segalloc/segalloc/examples/internal/replica"
)

func TestMain(m *testing.M) { exampletest.Main(m, main) }

// checkRecovery checks the output of four ranks, and returns the survivors.
func checkRecovery(t *testing.T, out string, v victim) []int {
	t.Helper()
	survivors := slices.Delete([]int{0, 1, 2, 3}, v.rank, v.rank+1)
	assert.Contains(t, out, fmt.Sprintf("rank %d: dying in step %d,", v.rank, v.step))
	for _, rank := range survivors {
		assert.Regexp(t, fmt.Sprintf(`rank %d: at step 0 with ranks \[0 1 2 3\]; registrations: [1-9]`, rank), out)
		assert.Regexp(t, fmt.Sprintf(`rank %d: step \d+ failed with \*`, rank), out)
		assert.Contains(t, out, fmt.Sprintf("rank %d: the old group holds 0 registrations", rank))
		assert.Regexp(t, fmt.Sprintf(`rank %d: at step (%d|%d) with ranks \Q%v\E; registrations: [1-9]`, rank, v.step-1, v.step, survivors), out)
	}
	exampletest.CheckOutput(t, out, survivors...)
	return survivors
}

func TestSurvivorsLearnWhatOneRankDoes(t *testing.T) {
	for _, v := range []victim{{rank: 0, step: 60}, {rank: 3, step: exampletest.Steps - 1}} {
		t.Run(fmt.Sprint("rank", v.rank), func(t *testing.T) {
			t.Parallel()
			var text strings.Builder
			out, replicas := log.New(&text, "", 0), make([]*replica.Replica, 4)
			err := group.OnHost(4).Run(t.Context(), func(ctx context.Context, c *comm.Comm) (err error) {
				replicas[c.Rank()], err = survive(ctx, c, exampletest.Steps, v, out)
				assert.Zero(t, c.Allocator().Stats().Allocation.All.Current)
				return err
			}, comm.WithTimeout(time.Second))
			require.NoError(t, err, text.String())
			assert.Contains(t, text.String(), "failed with *comm.TimeoutError")
			assert.Nil(t, replicas[v.rank])
			survivors := checkRecovery(t, text.String(), v)
			first := replicas[survivors[0]].Net
			exampletest.CheckWeights(t, first)
			for _, rank := range survivors[1:] {
				assert.Equal(t, first, replicas[rank].Net)
			}
		})
	}
}

func TestAVictimMustExist(t *testing.T) {
	assert.NoError(t, victim{rank: 3, step: 9}.check(4, 10))
	assert.ErrorContains(t, victim{}.check(1, 10), "two ranks")
	assert.ErrorContains(t, victim{rank: 4}.check(4, 10), "-victim")
	assert.ErrorContains(t, victim{step: 10}.check(4, 10), "-at")
}
