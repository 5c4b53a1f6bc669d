package alloc_test

import (
	"math"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/settings"
)

// PyTorch's keys. What the first nine do is tested in torch_test.go.
var (
	torchOnlySettings = []string{
		"large_segment_size_mb:32", "max_split_size_mb:128", "max_non_split_rounding_mb:64",
		"garbage_collection_threshold:0.8", "roundup_power2_divisions:[256:1,512:2,>:8]", "throw_on_cudamalloc_oom:True",
		"pinned_reserve_segment_size_mb:64", "pinned_max_round_threshold_mb:128", "pinned_max_cached_size_mb:256",
	}
	mootSettings = []string{
		"backend:native", "backend:cudaMallocAsync", "expandable_segments:True", "release_lock_on_cudamalloc:True",
		"release_lock_on_hipmalloc:False", "graph_capture_record_stream_reuse:True", "pinned_use_cuda_host_register:True",
		"pinned_use_hip_host_register:True", "pinned_num_register_threads:128", "pinned_use_background_threads:True",
		"pinned_free_catch_all:True", "expandable_segments_reserve:40G", "expandable_segments_reserve:1.125",
		"expandable_segments_reserve_by_class:[small:0.1,large:40G]", "large_block_placement:first_fit", "first_fit_max_size_mb:64",
	}
)

func (r *rig) ineffectiveKeys() (keys []string) {
	for _, i := range r.Ineffective() {
		assert.NotEmpty(r.t, i.Why)
		keys = append(keys, i.Key)
	}
	return keys
}

func TestEveryPyTorchKeyIsHonouredOrReported(t *testing.T) {
	assert.Empty(t, tunedRig(t, "per_process_memory_fraction:0.9,"+strings.Join(torchOnlySettings, ",")).Ineffective())
	assert.Empty(t, newRig(t, alloc.WithConf("per_process_memory_fraction:0.9")).Ineffective())
	for _, setting := range torchOnlySettings {
		key, _, _ := strings.Cut(setting, ":")
		assert.Equal(t, []alloc.Ineffective{{Key: key, Why: "it tunes the torch policy, and this is lean"}}, newRig(t, alloc.WithConf(setting)).Ineffective())
	}
	for _, setting := range mootSettings {
		key, _, _ := strings.Cut(setting, ":")
		assert.Equal(t, []string{key}, tunedRig(t, setting+","+setting).ineffectiveKeys())
	}
}

func TestSettingsThatNeedAnother(t *testing.T) {
	r := tunedRig(t, "garbage_collection_threshold:0.5,throw_on_cudamalloc_oom:True,max_non_split_rounding_mb:64")
	assert.Equal(t, []string{"garbage_collection_threshold", "max_non_split_rounding_mb", "throw_on_cudamalloc_oom"}, r.ineffectiveKeys())
	require.NoError(t, r.DefaultPool().SetLimit(device.GiB))
	assert.Equal(t, []string{"garbage_collection_threshold", "max_non_split_rounding_mb"}, r.ineffectiveKeys())
	require.NoError(t, r.SetLimit(device.GiB))
	assert.Equal(t, "max_non_split_rounding_mb has no effect: it needs max_split_size_mb", r.Ineffective()[0].String())
}

func TestTorchSettingsLeaveOtherPoliciesAlone(t *testing.T) {
	r := newRig(t, alloc.WithConf("roundup_power2_divisions:4"))
	named := r.namedPool("torch", alloc.PoolPolicy(alloc.Torch))
	r.alloc(84 * MiB)
	r.allocFrom(named, 84*MiB)
	assert.Equal(t, 84*MiB, r.DefaultPool().Stats().AllocatedBytes.All.Current)
	assert.Equal(t, 96*MiB, named.Stats().AllocatedBytes.All.Current)
}

var badSettings = map[string]string{
	"max_split_size:40":                `unknown setting "max_split_size": did you mean max_split_size_mb?`,
	"Expandable_Segments:True":         "did you mean expandable_segments?",
	`"policy:torch"`:                   "did you mean policy?",
	"colour:blue":                      `unknown setting "colour"`,
	"max_split_size_mb=40":             `"max_split_size_mb=40" is not a pair`,
	"max_split_size_mb,40":             `"max_split_size_mb" is not a pair`,
	"max_split_size_mb:40,":            `stray "," after "max_split_size_mb:40"`,
	"debug:True;stacks:True":           `stray ";" after "debug:True"`,
	"garbage_collection_threshold:0,5": `"5", after "garbage_collection_threshold:0"`,
	"max_split_size_mb:40abc":          `"max_split_size_mb:40abc": write a whole number`,
	"max_split_size_mb:-1":             `"max_split_size_mb:-1": write a whole number`,
	"max_split_size_mb:[1:2]":          `"max_split_size_mb:[1:2]": write a whole number`,
	"max_split_size_mb:0":              `"max_split_size_mb:0": it must be more than 0`,
	"max_split_size_mb:19":             "max_split_size_mb is 19 MiB, and must be at least the large segment size, 20 MiB",
	"max_non_split_rounding_mb:19":     "max_non_split_rounding_mb is 19 MiB",
	"large_segment_size_mb:10":         "large_segment_size_mb is 10 MiB, and must be more than 10 MiB",
	"garbage_collection_threshold:0":   `"garbage_collection_threshold:0": write a number between 0 and 1`,
	"garbage_collection_threshold:1":   "between 0 and 1",
	"per_process_memory_fraction:NaN":  `"per_process_memory_fraction:NaN": write a number from 0 to 1`,
	"per_process_memory_fraction:80%":  "from 0 to 1",
	"roundup_power2_divisions:3":       `"3" is not a power of two`,
	"roundup_power2_divisions:0":       `"0" is not a power of two`,
	"roundup_power2_divisions:[48:2]":  `"48" is not a power of two`,
	"roundup_power2_divisions:[64:6]":  `"6" is not a power of two`,
	"roundup_power2_divisions:[64:2":   `the list of "roundup_power2_divisions" lacks its closing "]"`,
	"throw_on_cudamalloc_oom:true":     `"throw_on_cudamalloc_oom:true": write True or False`,
	"policy:fast":                      `no policy "fast"`,
	"limit:8G":                         `"limit:8G"`,
	"timeout_ms:0":                     `"timeout_ms:0": it must be more than 0`,
	"leeway:4%":                        `"leeway:4%"`,
	"patience_ms:1s":                   `"patience_ms:1s"`,
}

func TestBadSettingsAreNamed(t *testing.T) {
	r := tunedRig(t, "roundup_power2_divisions:4")
	for text, want := range badSettings {
		for _, err := range []error{settings.Check(text), errOf(alloc.New(r.dev, alloc.WithConf(text), alloc.WithConf(""))), r.Configure(text)} {
			require.ErrorIs(t, err, alloc.ErrInvalid, text)
			assert.ErrorContains(t, err, want)
			assert.NotContains(t, err.Error(), "\n", "one mistake makes one message")
		}
		assert.Error(t, r.Configure("limit:1,expandable_segments:True,"+text))
	}
	r.alloc(84 * MiB)
	assert.Equal(t, 96*MiB, r.reserved(), "nothing has changed")
	assert.Empty(t, r.Ineffective())
	assert.Equal(t, "roundup_power2_divisions:4", r.Snapshot().Settings)
}

func TestBadTuningOptions(t *testing.T) {
	dev := newRig(t).dev
	for _, f := range []float64{-0.1, 1.1, math.NaN()} {
		assert.ErrorIs(t, errOf(alloc.New(dev, alloc.WithMemoryFraction(f))), alloc.ErrInvalid)
	}
	for _, s := range []alloc.TorchSettings{
		{LargeSegmentSize: MiB}, {MaxSplitSize: -1}, {MaxNonSplitRounding: math.MaxInt64}, {GCThreshold: math.NaN()},
		{RoundupDivisions: [16]int{3}}, {RoundupDivisions: [16]int{math.MinInt}}, {PinnedReserve: -1},
	} {
		assert.ErrorIs(t, errOf(alloc.New(dev, alloc.WithTorchSettings(s))), alloc.ErrInvalid, s)
	}
	r := newRig(t, nil, alloc.WithLogger(nil), alloc.WithOOMHandler(nil), alloc.WithOOMObserver(nil), alloc.WithProcesses(nil))
	r.cannotAlloc(r.DefaultPool(), 1<<50)
}

func TestOptionsOverrideTheEnvironment(t *testing.T) {
	t.Setenv(alloc.ConfVariable, " policy : tight,\n\tlimit:64 MiB, timeout_ms:1500, patience_ms:0, debug:True ")
	r := newRig(t)
	assert.Equal(t, alloc.Tight, r.Policy())
	assert.Equal(t, 1500*time.Millisecond, r.Timeout())
	assert.Equal(t, 64*MiB, r.oom(66*MiB).Limit)
	assert.NoError(t, r.Check())

	r = newRig(t, alloc.WithConf("policy:lean,limit:32MiB"), torch)
	assert.Equal(t, alloc.Torch, r.Policy())
	assert.Equal(t, 32*MiB, r.oom(66*MiB).Limit)

	t.Setenv(alloc.ConfVariable, "polcy:torch")
	assert.ErrorContains(t, errOf(alloc.New(r.dev)), `SEGALLOC_CONF: unknown setting "polcy": did you mean policy?`)
}

func TestConfigure(t *testing.T) {
	r := tunedRig(t, "large_segment_size_mb:32,max_split_size_mb:32,limit:1GiB")
	for _, text := range []string{"policy:lean", "timeout_ms:1", "patience_ms:1", "leeway:0.2", "prompt_frees:True", "stacks:True", "debug:True"} {
		assert.ErrorContains(t, r.Configure(text), "fixed", text)
	}
	require.NoError(t, r.Configure("policy:torch"))
	r.free(r.alloc(2 * MiB))
	r.alloc(2 * MiB)
	assert.Equal(t, []int{32}, r.segmentMiBs(), "max_split_size_mb is reset, and large_segment_size_mb is not")
	assert.Equal(t, device.GiB, r.oom(2*device.GiB).Limit)

	require.NoError(t, r.Configure("roundup_power2_divisions:2"))
	r.alloc(5 * MiB)
	assert.Equal(t, 8*MiB, r.Stats().AllocatedBytes.All.Current, "a cache hit heeds it too")
}

// Whatever string is accepted must give an allocator that works.
func FuzzSettings(f *testing.F) {
	for text := range badSettings {
		f.Add(text, int64(1))
	}
	f.Add(strings.Join(mootSettings, ","), int64(MiB))
	f.Add("limit:1GiB,"+strings.Join(torchOnlySettings, ","), int64(300*MiB))
	f.Add("debug:True,roundup_power2_divisions:2,limit:9223372036854775807", int64(1<<60-1))
	for _, key := range []string{"large_segment_size_mb", "max_split_size_mb", "pinned_reserve_segment_size_mb", "timeout_ms", "patience_ms"} {
		f.Add(key+":99999999999999999999", int64(2*MiB))
	}
	f.Fuzz(func(t *testing.T, text string, size int64) {
		if err := settings.Check(text); err != nil {
			require.ErrorIs(t, err, alloc.ErrInvalid)
			return
		}
		dev, err := sim.Open(sim.Config{})
		require.NoError(t, err)
		a, err := alloc.New(dev, torch, alloc.WithConf(text))
		require.NoError(t, err)
		require.NoError(t, a.Configure(text))
		for _, p := range []*alloc.Pool{a.DefaultPool(), a.HostPool(), a.DefaultPool()} {
			b, err := p.Alloc(device.Size(size&math.MaxInt64), nil)
			if err != nil {
				require.ErrorIs(t, err, alloc.ErrOutOfMemory)
			}
			require.NoError(t, audit(a))
			require.NoError(t, a.Free(b))
		}
		require.NoError(t, a.Close())
		require.Zero(t, dev.Usage())
	})
}
