//go:build !gpu

package gomlx_test

import (
	"errors"
	"os"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/gomlx/compute"
	cudabackend "github.com/gomlx/compute-cuda"
	"github.com/gomlx/gomlx/core/tensors"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/contrib/gomlx"
	"github.com/segalloc/segalloc/contrib/gomlx/example/transformer"
	"github.com/segalloc/segalloc/contrib/gomlx/internal/backends"
	"github.com/segalloc/segalloc/contrib/gomlx/internal/gomlxtest"
	"github.com/segalloc/segalloc/contrib/gomlx/internal/gpus"
)

func counter(t *testing.T, name string) uint64 {
	address, err := gpus.DriverFunction(name)
	require.NoError(t, err)
	return (*(**atomic.Uint64)(unsafe.Pointer(&address))).Load()
}

func assertDriverAllocatedNothing(t *testing.T, config string) {
	assert.Zero(t, counter(t, "fake_own_allocations"))
	if config == "cuda" {
		assert.Positive(t, counter(t, "fake_graph_launches"))
	}
}

func TestAPluginThatHasChangedIsRefusedByName(t *testing.T) {
	for variable, why := range map[string]string{
		"FAKE_PJRT_ALLOCATES_WITH=cuMemAllocAsync": "it takes its buffers from elsewhere",
		"FAKE_PJRT_FREES_WITH=cuMemPoolTrimTo":     "it does not give its buffers back",
	} {
		t.Run(why, func(t *testing.T) {
			t.Parallel()
			gomlxtest.InProcess(t, func() {
				plugin := os.Getenv(gomlxtest.PluginVariable)
				for range 2 {
					_, err := compute.NewWithConfig("xla:" + plugin)
					assert.ErrorIs(t, err, errors.ErrUnsupported)
					assert.ErrorContains(t, err, plugin)
					assert.ErrorContains(t, err, why)
				}
			}, variable)
		})
	}
}

func TestXLAsOwnChoiceOfAllocatorIsOverridden(t *testing.T) {
	gomlxtest.InProcess(t, func() {
		for _, options := range []string{",preallocate=true,allocator=bfc", ",nopreallocate,tf32"} {
			_, err := compute.NewWithConfig("stablehlo:" + os.Getenv(gomlxtest.PluginVariable) + options)
			assert.NoError(t, err)
		}
	})
}

// A step that made streams would write their list while the steps beside it read that list.
func TestNoStepOfTheCUDABackendMakesStreams(t *testing.T) {
	gomlxtest.InProcess(t, func() {
		for range 2 { // The second back end finds the table of driver functions redirected already.
			backend, _ := open(t, "cuda")
			streams, launches := counter(t, "fake_streams_created"), counter(t, "fake_graph_launches")
			trainer := newTrainer(backend)
			for range 4 {
				_, err := trainer.TrainStep(transformer.Data{Rows: 8}.Batch(0))
				require.NoError(t, err)
			}
			require.Greater(t, counter(t, "fake_graph_launches"), launches)
			assert.Equal(t, streams, counter(t, "fake_streams_created"))
			backend.Finalize()
		}
	})
}

func TestAnEarlierBackendsMemoryGoesBackToTheDriver(t *testing.T) {
	gomlxtest.InProcess(t, func() {
		earlier, err := cudabackend.New("")
		require.NoError(t, err)
		old := tensors.FromScalar(int32(7))
		require.NoError(t, old.ToDevice(earlier, 0))
		require.EqualValues(t, 1, counter(t, "fake_own_allocations"))
		open(t, "cuda")
		assert.NoError(t, old.FinalizeAll())
	})
}

func TestARankOnTheSecondGPUKnowsItAsDevice0(t *testing.T) {
	gomlxtest.EachBackend(t, func(t *testing.T, config string) {
		backend, err := backends.OnGPU(config, 1)
		require.NoError(t, err)
		value := tensors.FromScalar(int32(7))
		require.NoError(t, value.ToDevice(backend, 0))
		for ordinal, want := range []int64{0, 1} {
			mem, err := gomlx.Memory(ordinal)
			require.NoError(t, err)
			assert.Equal(t, want, mem.Stats().Allocation.All.Current)
		}
		assert.Equal(t, int32(7), value.Value())
	})
}
