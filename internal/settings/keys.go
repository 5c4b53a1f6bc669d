package settings

import (
	"fmt"
	"maps"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/conf"
)

// key is what one key of a settings string does.
type key struct {
	apply   func(conf.Pair) error
	choices []string // These are the values, if they are words.
	ignored string   // This says why the key has no effect, if it has none. Such a key has no apply, and takes any value.
}

// keys returns every key, bound to the fields of s.
func (s *Settings) keys() map[string]key {
	const (
		paged    = "lean and tight have pages of their own, and torch keeps whole segments"
		unlocked = "no lock is ever held around a driver call"
		mapped   = "pinned memory is mapped by the driver, in the calling goroutine"
		bestFit  = "torch places by best fit"
	)
	t := &s.Torch
	return map[string]key{
		"policy":       field(&s.Policy, func(p conf.Pair) (Policy, error) { return ParsePolicy(p.Value) }, policyNames...),
		"limit":        field(&s.Limit, func(p conf.Pair) (device.Size, error) { return device.ParseSize(p.Value) }),
		"timeout_ms":   field(&s.Timeout, milliseconds(1)),
		"patience_ms":  field(&s.Patience, milliseconds(0)),
		"leeway":       field(&s.Leeway, conf.Pair.Fraction),
		"pages":        boolean(&s.Pages),
		"history":      field(&s.History, events),
		"prompt_frees": boolean(&s.PromptFrees),
		"stacks":       boolean(&s.Stacks),
		"debug":        boolean(&s.Debug),

		"per_process_memory_fraction": field(&s.Fraction, conf.Pair.Fraction),

		keyLargeSegment:  field(&t.LargeSegmentSize, mebibytes),
		keyMaxSplit:      field(&t.MaxSplitSize, mebibytes),
		keyNonSplit:      field(&t.MaxNonSplitRounding, mebibytes),
		keyGC:            field(&t.GCThreshold, threshold),
		keyDivisions:     field(&t.RoundupDivisions, divisions),
		keyThrow:         boolean(&t.ThrowOnOOM),
		keyPinnedRound:   field(&t.PinnedMaxRound, pinnedBound),
		keyPinnedCached:  field(&t.PinnedMaxCached, pinnedBound),
		keyPinnedReserve: field(&t.PinnedReserve, mebibytes),

		"backend":                              {ignored: "segalloc is the allocator"},
		"expandable_segments":                  {ignored: paged},
		"expandable_segments_reserve":          {ignored: paged},
		"expandable_segments_reserve_by_class": {ignored: paged},
		"release_lock_on_cudamalloc":           {ignored: unlocked},
		"release_lock_on_hipmalloc":            {ignored: unlocked},
		"graph_capture_record_stream_reuse":    {ignored: "a block that two streams of a capture use is not reused before the capture ends"},
		"pinned_use_cuda_host_register":        {ignored: mapped},
		"pinned_use_hip_host_register":         {ignored: mapped},
		"pinned_num_register_threads":          {ignored: mapped},
		"pinned_use_background_threads":        {ignored: "pending frees are polled when memory is wanted"},
		"pinned_free_catch_all":                {ignored: "a failed free is an error value"},
		"large_block_placement":                {ignored: bestFit},
		"first_fit_max_size_mb":                {ignored: bestFit},
	}
}

// field returns a key that reads its value into a field.
func field[T any](into *T, read func(conf.Pair) (T, error), choices ...string) key {
	return key{choices: choices, apply: func(p conf.Pair) (err error) {
		*into, err = read(p)
		return err
	}}
}

func boolean(into *bool) key { return field(into, conf.Pair.Bool, "True", "False") }

func (s *Settings) set(pair conf.Pair) error {
	keys := s.keys()
	k, known := keys[pair.Key]
	if !known {
		if near := conf.Nearest(pair.Key, slices.Sorted(maps.Keys(keys))); near != "" {
			return fmt.Errorf("unknown setting %.80q: did you mean %s?", pair.Key, near)
		}
		return fmt.Errorf("unknown setting %.80q", pair.Key)
	}
	if k.ignored != "" {
		// The list is cloned because the running allocator may still share it.
		s.ignored = slices.DeleteFunc(slices.Clone(s.ignored), func(i Ignored) bool { return i.Key == pair.Key })
		s.ignored = append(s.ignored, Ignored{pair.Key, k.ignored})
		return nil
	}
	if err := k.apply(pair); err != nil {
		return fmt.Errorf("setting %.120q: %w", pair.String(), err)
	}
	return nil
}

// Effective returns the keys that can have an effect, each with its values if they are words.
func Effective() map[string][]string {
	effective := map[string][]string{}
	for name, k := range new(Settings).keys() {
		if k.ignored == "" {
			effective[name] = k.choices
		}
	}
	return effective
}
