package settings

import (
	"math"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

const MiB = device.MiB

func applied(t *testing.T, texts ...string) *Settings {
	s := Default()
	for _, text := range texts {
		require.NoError(t, s.Apply(text))
	}
	return &s
}

func TestEveryKeyThatHasAnEffectIsInTheManual(t *testing.T) {
	manual, err := os.ReadFile("../../docs/reference.md")
	require.NoError(t, err)
	offered := Effective()
	for name := range offered {
		assert.Contains(t, string(manual), "`"+name+"`")
	}
	assert.Equal(t, []string{"lean", "torch", "tight"}, offered["policy"])
}

func TestEachKeySetsItsField(t *testing.T) {
	for text, edit := range map[string]func(*Settings){
		"policy:tight":                       func(s *Settings) { s.Policy = Tight },
		"limit:8GiB":                         func(s *Settings) { s.Limit = 8 * device.GiB },
		"timeout_ms:5":                       func(s *Settings) { s.Timeout = 5 * time.Millisecond },
		"patience_ms:0":                      func(s *Settings) { s.Patience = 0 },
		"patience_ms:99999999999999999999":   func(s *Settings) { s.Patience = longestWait.Truncate(time.Millisecond) },
		"leeway:0.25":                        func(s *Settings) { s.Leeway = 0.25 },
		"history:7":                          func(s *Settings) { s.History = 7 },
		"prompt_frees:True":                  func(s *Settings) { s.PromptFrees = true },
		"stacks:True":                        func(s *Settings) { s.Stacks = true },
		"debug:True":                         func(s *Settings) { s.Debug = true },
		"per_process_memory_fraction:0.5":    func(s *Settings) { s.Fraction = 0.5 },
		"large_segment_size_mb:12":           func(s *Settings) { s.Torch.LargeSegmentSize = 12 * MiB },
		"max_split_size_mb:100000000B":       func(s *Settings) { s.Torch.MaxSplitSize = 100_000_000 },
		"max_non_split_rounding_mb:20":       func(s *Settings) { s.Torch.MaxNonSplitRounding = 20 * MiB },
		"garbage_collection_threshold:0.5":   func(s *Settings) { s.Torch.GCThreshold = 0.5 },
		"throw_on_cudamalloc_oom:True":       func(s *Settings) { s.Torch.ThrowOnOOM = true },
		"pinned_max_round_threshold_mb:3":    func(s *Settings) { s.Torch.PinnedMaxRound = 3 * MiB },
		"pinned_max_cached_size_mb:0":        func(s *Settings) { s.Torch.PinnedMaxCached = 1 },
		"pinned_reserve_segment_size_mb:100": func(s *Settings) { s.Torch.PinnedReserve = 100 * MiB },
	} {
		want := Default()
		want.lastText = text
		edit(&want)
		got := applied(t, text)
		assert.Equal(t, &want, got)
		assert.NoError(t, got.Validate(), text)
	}
}

func TestBadStringsAreRefusedWithAReason(t *testing.T) {
	for text, reason := range map[string]string{
		"debug:True,":                    "stray",
		"polcy:lean":                     "did you mean policy?",
		"colour:red":                     `unknown setting "colour"`,
		"policy:fast":                    "choose lean, tight or torch",
		"timeout_ms:0":                   "more than 0",
		"max_split_size_mb:0":            "more than 0",
		"max_split_size_mb:40abc":        "whole number",
		"max_split_size_mb:19":           "at least the large segment size",
		"max_non_split_rounding_mb:19":   "at least the large segment size",
		"large_segment_size_mb:10":       "more than 10 MiB",
		"garbage_collection_threshold:1": "between 0 and 1",
		"roundup_power2_divisions:3":     "power of two",
		"roundup_power2_divisions:[3:4]": "power of two",
		"roundup_power2_divisions:[4:3]": "power of two",
	} {
		assert.ErrorIs(t, Check(text), device.ErrInvalid, text)
		assert.ErrorContains(t, Check(text), reason, text)
	}
	assert.NoError(t, Check("expandable_segments_reserve_by_class:[a:40G,b:.5], backend:other"), "a key without effect takes any value")
}

func TestValidateRefusesWhatOnlyOptionsCanSet(t *testing.T) {
	for reason, edit := range map[string]func(*Settings){
		"policy 3":      func(s *Settings) { s.Policy = Tight + 1 },
		"limit -1":      func(s *Settings) { s.Limit = -1 },
		"history -1":    func(s *Settings) { s.History = -1 },
		"timeout 0s":    func(s *Settings) { s.Timeout = 0 },
		"patience -1ns": func(s *Settings) { s.Patience = -1 },
		"fraction NaN":  func(s *Settings) { s.Fraction = math.NaN() },
		"leeway 2":      func(s *Settings) { s.Leeway = 2 },
		"the sizes":     func(s *Settings) { s.Torch.PinnedReserve = -1 },
		keyGC:           func(s *Settings) { s.Torch.GCThreshold = 1 },
		keyDivisions:    func(s *Settings) { s.Torch.RoundupDivisions[2] = 3 },
	} {
		s := Default()
		edit(&s)
		assert.ErrorContains(t, s.Validate(), reason)
	}
}

// As in PyTorch, the first item also covers the sizes below it, and a doubling that no item names gets no divisions.
func TestAListOfDivisionsCoversRangesOfSizes(t *testing.T) {
	torch := applied(t, "roundup_power2_divisions:[256:4,1024:2,>:8]").Torch
	for size, want := range map[device.Size]int{1: 4, 512*MiB - 1: 4, 512 * MiB: 0, 1024 * MiB: 2, 2048 * MiB: 8, device.TiB: 8} {
		assert.Equal(t, want, torch.Divisions(size), size)
	}
}

func TestALaterStringResetsOnlyWhatPyTorchResets(t *testing.T) {
	const kept = "large_segment_size_mb:12,pinned_max_cached_size_mb:1"
	s := applied(t, kept+",max_split_size_mb:50,max_non_split_rounding_mb:50,garbage_collection_threshold:0.5,roundup_power2_divisions:4", "")
	assert.Equal(t, Torch{LargeSegmentSize: 12 * MiB, PinnedMaxCached: MiB}, s.Torch)
	assert.Equal(t, kept, s.Text())
	assert.Equal(t, Tuning{Fraction: 1, Torch: Torch{PinnedMaxCached: MiB}}, s.ForHost())
}

func TestTheTextOfATuningGivesThatTuning(t *testing.T) {
	const text = "policy:torch, max_split_size_mb:50"
	assert.Equal(t, text, applied(t, text).Text())
	for _, torch := range []Torch{
		{MaxSplitSize: 100_000_000, GCThreshold: 1e-7, ThrowOnOOM: true, PinnedMaxRound: 1},
		{RoundupDivisions: [divisionBuckets]int{3: 4, 15: 2}},
		applied(t, "roundup_power2_divisions:4").Torch,
	} {
		tuning := Tuning{Torch: torch}
		assert.Equal(t, torch, applied(t, tuning.Text()).Torch)
	}
}

func TestWhichKeysHaveNoEffect(t *testing.T) {
	const needLimits = keyGC + ":0.5," + keyThrow + ":True"
	for _, c := range []struct {
		text                 string
		policy               Policy
		limited, poolLimited bool
		want                 []string
	}{
		{"backend:native,backend:native", TorchPolicy, true, false, []string{"backend"}},
		{keyMaxSplit + ":50,debug:True", Lean, true, false, []string{keyMaxSplit}},
		{keyNonSplit + ":50", TorchPolicy, true, false, []string{keyNonSplit}},
		{keyNonSplit + ":50," + keyMaxSplit + ":50", TorchPolicy, false, false, nil},
		{needLimits, TorchPolicy, false, false, []string{keyGC, keyThrow}},
		{needLimits, TorchPolicy, false, true, []string{keyGC}},
		{needLimits, TorchPolicy, true, false, nil},
	} {
		var got []string
		for _, ignored := range applied(t, c.text).Ineffective(c.policy, c.limited, c.poolLimited) {
			got = append(got, ignored.Key)
		}
		assert.Equal(t, c.want, got, c.text)
	}
}
