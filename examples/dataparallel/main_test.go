package main

import (
	"context"
	"fmt"
	"log"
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

func TestRanksLearnWhatOneDoes(t *testing.T) {
	for _, ranks := range [][]int{{0}, {0, 1, 2}, {0, 1, 2, 3}} { // three have uneven shards
		t.Run(fmt.Sprint(len(ranks)), func(t *testing.T) {
			t.Parallel()
			var text strings.Builder
			out, replicas := log.New(&text, "", 0), make([]*replica.Replica, len(ranks))
			require.NoError(t, group.OnHost(len(ranks)).Run(t.Context(), func(ctx context.Context, c *comm.Comm) (err error) {
				replicas[c.Rank()], err = train(ctx, c, exampletest.Steps, out)
				assert.Zero(t, c.Allocator().Stats().Allocation.All.Current)
				return err
			}, comm.WithTimeout(time.Minute)))
			exampletest.CheckOutput(t, text.String(), ranks...)
			exampletest.CheckWeights(t, replicas[0].Net)
			for _, r := range replicas[1:] {
				assert.Equal(t, replicas[0].Net, r.Net)
			}
		})
	}
}

func TestProcessesSayThatTheyNeedAGPU(t *testing.T) {
	t.Setenv("CUDA_VISIBLE_DEVICES", "")
	out, err := exampletest.Launch(t, 0)
	assert.ErrorContains(t, err, "exited with status 1")
	assert.Contains(t, out, "need NCCL and a GPU; start it without segalloc launch")
}
