package gomlx_test

import (
	"path/filepath"
	"runtime/debug"
	"sync"
	"testing"

	"github.com/gomlx/compute"
	"github.com/gomlx/compute/dtypes"
	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/graph"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/gomlx/gomlx/ml/model"
	"github.com/gomlx/gomlx/ml/train"
	"github.com/gomlx/gomlx/ml/train/optimizer"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/contrib/gomlx"
	"github.com/segalloc/segalloc/contrib/gomlx/example/transformer"
	"github.com/segalloc/segalloc/contrib/gomlx/internal/backends"
	"github.com/segalloc/segalloc/contrib/gomlx/internal/gomlxtest"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/testenv"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

func TestMain(m *testing.M) { testenv.Run(func() { gomlxtest.Main(m) }) }

func open(t *testing.T, config string, options ...alloc.Option) (compute.Backend, *segalloc.Memory) {
	mem, err := gomlx.Memory(0, options...)
	require.NoError(t, err)
	backend, err := compute.NewWithConfig(config)
	require.NoError(t, err)
	return backend, mem
}

func newTrainer(backend compute.Backend) *train.Trainer {
	net := transformer.Model{Layers: 1, Width: 64}
	return train.NewTrainer(backend, model.NewStore(), net.Logits, transformer.Loss, optimizer.Adam().LearningRate(3e-3).Done(), nil, nil)
}

func TestATrainingLoopRunsInTheAllocatorsMemory(t *testing.T) {
	gomlxtest.EachBackend(t, func(t *testing.T, config string) {
		backend, mem := open(t, config)
		trainer, data := newTrainer(backend), transformer.Data{Rows: 8}
		_, err := train.NewLoop(trainer).RunSteps(data, 30)
		require.NoError(t, err)
		warm := mem.Stats()
		metrics, err := train.NewLoop(trainer).RunSteps(data, 30)
		require.NoError(t, err)
		assert.Equal(t, warm.ReservedBytes.All.Peak, mem.Stats().ReservedBytes.All.Peak, "a warm loop does not grow")
		if gomlxtest.OnGPU {
			assert.Less(t, tensors.ToScalar[float32](metrics[0]), float32(4), "a guess has a loss of 5.5")
		}

		for v := range trainer.Store().IterVariables() {
			buffer, err := v.MustValue().Buffer(backend, 0)
			require.NoError(t, err)
			block, err := backends.Block(buffer)
			require.NoError(t, err, v.Path())
			assert.EqualValues(t, v.Shape().ByteSize(), block.Size())
		}
		assertDriverAllocatedNothing(t, config)

		path := filepath.Join(t.TempDir(), "snapshot.pickle")
		require.NoError(t, mem.Dump(path))
		snap, err := snapfile.ReadFile(path)
		require.NoError(t, err)
		assert.NotEmpty(t, snap.Segments)

		backend.Finalize()
		assert.Zero(t, mem.Stats().AllocatedBytes.All.Current)
		assert.NoError(t, mem.EmptyCache(), "the back end has destroyed its streams")
		assert.Zero(t, mem.Stats().ReservedBytes.All.Current)
		assert.NoError(t, mem.Close())
	})
}

const tensorBytes = 16 * device.MiB

// makers has the two ways in which a program gets a large tensor on the device.
func makers(t *testing.T, backend compute.Backend) map[string]func() (*tensors.Tensor, error) {
	shape := shapes.Make(dtypes.Float32, int(tensorBytes/4))
	fill, err := graph.NewExec(backend, func(x *graph.Node) *graph.Node { return graph.Add(graph.Iota(x.Graph(), shape, 0), x) })
	require.NoError(t, err)
	return map[string]func() (*tensors.Tensor, error){
		"an upload": func() (*tensors.Tensor, error) {
			made := tensors.FromShape(shape)
			return made, made.ToDevice(backend, 0)
		},
		"a result": func() (*tensors.Tensor, error) {
			results, err := fill.Call(float32(1))
			if err != nil {
				return nil, err
			}
			return results[0], nil
		},
	}
}

func TestRunningOutCollectsGarbageFirstAndThenExplains(t *testing.T) {
	gomlxtest.EachBackend(t, func(t *testing.T, config string) {
		debug.SetGCPercent(-1)
		const fit = 8
		backend, _ := open(t, config, alloc.WithLimit(fit*tensorBytes))
		for way, newTensor := range makers(t, backend) {
			for range 3 * fit {
				_, err := newTensor()
				require.NoError(t, err, way)
			}
			var live []*tensors.Tensor
			made, err := newTensor()
			for ; err == nil; made, err = newTensor() {
				live = append(live, made)
				require.LessOrEqual(t, len(live), fit)
			}
			assert.ErrorContains(t, err, "segalloc: out of memory on cuda:0: cannot allocate 16 MiB under a limit of 128 MiB", way)
			t.Log(way, len(live), err)
			require.NoError(t, live[0].FinalizeAll())
			_, err = newTensor()
			assert.NoError(t, err, way)
		}
	})
}

func TestAProgramsOwnHandlerDoesNotStopTheCollection(t *testing.T) {
	gomlxtest.EachBackend(t, func(t *testing.T, config string) {
		debug.SetGCPercent(-1)
		backend, _ := open(t, config, alloc.WithLimit(3*tensorBytes), alloc.WithOOMHandler(func(*alloc.OOMError) bool { return false }))
		upload := makers(t, backend)["an upload"]
		for range 10 {
			_, err := upload()
			require.NoError(t, err)
		}
		_, err := gomlx.Memory(0, alloc.WithLimit(device.GiB))
		assert.ErrorContains(t, err, "open already")
	})
}

func TestTrainersRunSideBySide(t *testing.T) {
	gomlxtest.EachBackend(t, func(t *testing.T, config string) {
		backend, mem := open(t, config)
		var losses [3]float32
		var wg sync.WaitGroup
		for i := range losses {
			wg.Go(func() {
				trainer := newTrainer(backend)
				trainer.Store().SetParam(model.ParamInitialSeed, int64(1))
				metrics, err := train.NewLoop(trainer).RunSteps(transformer.Data{Rows: 8}, 20)
				if assert.NoError(t, err) {
					losses[i] = tensors.ToScalar[float32](metrics[0])
				}
			})
		}
		wg.Wait()
		if gomlxtest.OnGPU {
			assert.InDeltaSlice(t, []float32{losses[0], losses[0]}, losses[1:], 1e-2)
		}
		assert.NoError(t, mem.Close())
		backend.Finalize()
	})
}
