//go:build gpu

package parallel

import (
	"context"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/gomlx/compute"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/optimizer"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/contrib/gomlx/example/transformer"
	"github.com/segalloc/segalloc/contrib/gomlx/internal/backends"
	"github.com/segalloc/segalloc/contrib/gomlx/internal/gomlxtest"
	"github.com/segalloc/segalloc/device"
)

const resultVariable = "SEGALLOC_TEST_RESULT"

// outcome is what a process has seen.
type outcome struct {
	Losses  []float32
	Weights []uint32                   // These are checksums, after every tenth step.
	Buffers map[comm.Kind][]device.Ptr // These are GoMLX's buffers that went into collectives.
}

// trainAsChild uses GoMLX's own trainer, on both ranks' rows, if there is no launcher.
func trainAsChild(t *testing.T) {
	const steps, rows = 60, 8
	rank, err := Join(t.Context())
	require.NoError(t, err)
	defer func() { assert.NoError(t, rank.Close()) }()
	net, adam := transformer.Model{Layers: 1, Width: 512}, optimizer.Adam().LearningRate(1e-4).Done()
	store, o := seeded(1+rank.Comm.Rank()), outcome{Buffers: map[comm.Kind][]device.Ptr{}}
	data := transformer.Data{Rows: 2 * rows}
	var loop *train.Loop
	run := func() ([]*tensors.Tensor, error) { return loop.RunSteps(data, steps) }
	if rank.Comm.Size() == 1 {
		loop = train.NewLoop(train.NewTrainer(rank.Backend, store, net.Logits, transformer.Loss, adam, nil, nil))
	} else {
		trainer := NewTrainer(rank.Comm, rank.Backend, store, net.Logits, transformer.Loss, adam, nil, nil)
		inPlace := trainer.group.inPlace
		trainer.group.inPlace = func(ctx context.Context, buffers []compute.Buffer, ops []comm.Op) error {
			block, err := backends.Block(buffers[0])
			require.NoError(t, err)
			o.Buffers[ops[0].Kind] = append(o.Buffers[ops[0].Kind], block.Ptr())
			return inPlace(ctx, buffers, ops)
		}
		ranksLoop := trainer.NewLoop()
		loop, data = ranksLoop.Loop, transformer.Data{FirstRow: rank.Comm.Rank() * rows, Rows: rows}
		run = func() ([]*tensors.Tensor, error) { return ranksLoop.RunSteps(t.Context(), data, steps) }
	}
	loop.OnStep("record", 0, func(loop *train.Loop, metrics []*tensors.Tensor) error {
		o.Losses = append(o.Losses, tensors.ToScalar[float32](metrics[0]))
		if loop.LoopStep%10 == 9 {
			o.Weights = append(o.Weights, crc32.ChecksumIEEE(fmt.Append(nil, weights(store))))
		}
		return nil
	})
	_, err = run()
	require.NoError(t, err)
	text, err := json.Marshal(o)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(os.Getenv(resultVariable), text, 0o600))
}

// It needs NCCL 2.30.3 or later, to put two ranks on one GPU.
func TestGPUTwoProcessesTrainOneModel(t *testing.T) {
	gomlxtest.Backends(t, func(t *testing.T, config string) {
		if gomlxtest.IsChild() {
			trainAsChild(t)
			return
		}
		t.Parallel()
		dir := t.TempDir()
		var outcomes [3]outcome // The last is that of the process that trains alone.
		var wg sync.WaitGroup
		for i := range outcomes {
			path := filepath.Join(dir, fmt.Sprint(i))
			cmd := gomlxtest.Command(t, "GOMLX_BACKEND="+config, resultVariable+"="+path, "NCCL_SOCKET_IFNAME=lo",
				"NCCL_MULTI_RANK_GPU_ENABLE=1", "NCCL_NVLS_ENABLE=0", "NCCL_DEBUG=INFO", "NCCL_DEBUG_SUBSYS=REG", "NCCL_DEBUG_FILE="+path+".log")
			if i < 2 {
				// The job's name gives it a port of its own, since the back ends' jobs run side by side.
				cmd.Env = append(cmd.Env, fmt.Sprint("RANK=", i), "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", "SEGALLOC_JOB="+dir, "SEGALLOC_SECRET="+dir)
			}
			wg.Go(func() {
				output, err := cmd.CombinedOutput()
				assert.NoError(t, err, "%s", output)
				text, _ := os.ReadFile(path)
				assert.NoError(t, json.Unmarshal(text, &outcomes[i]))
			})
		}
		wg.Wait()
		require.False(t, t.Failed())

		assert.Equal(t, outcomes[0].Weights, outcomes[1].Weights)
		alone, worst := outcomes[2].Losses, 0.0
		for step, want := range alone {
			worst = max(worst, math.Abs(float64((outcomes[0].Losses[step]+outcomes[1].Losses[step])/2/want-1)))
		}
		assert.Less(t, worst, 0.01)
		assert.Less(t, alone[len(alone)-1], 0.9*alone[0])
		t.Logf("the loss went from %v to %v; the ranks' mean was at most %.2g of it away", alone[0], alone[len(alone)-1], worst)

		for rank, o := range outcomes[:2] {
			log, err := os.ReadFile(filepath.Join(dir, fmt.Sprint(rank, ".log")))
			require.NoError(t, err)
			reused := map[comm.Kind]int{}
			for kind, buffers := range o.Buffers {
				for _, p := range buffers {
					if strings.Contains(string(log), fmt.Sprintf("IPC reuse buffer %v ", p)) {
						reused[kind]++
					}
				}
				t.Logf("rank %d, %v: 'IPC reuse buffer' for %d of %d buffers", rank, kind, reused[kind], len(buffers))
			}
			assert.Positive(t, reused[comm.Broadcast])
		}
	})
}
