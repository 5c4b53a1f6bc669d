package whatif

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/conf"
	"github.com/segalloc/segalloc/internal/settings"
)

// Keys of PYTORCH_CUDA_ALLOC_CONF and SEGALLOC_CONF that decide where blocks go.
const (
	KeyPolicy       = "policy"
	KeyPages        = "pages"
	KeyExpandable   = "expandable_segments"
	KeyMaxSplit     = "max_split_size_mb"
	KeyGC           = "garbage_collection_threshold"
	KeyDivisions    = "roundup_power2_divisions"
	keyNonSplit     = "max_non_split_rounding_mb"
	keyLargeSegment = "large_segment_size_mb"
	keyLeeway       = "leeway"
	keyThrow        = "throw_on_cudamalloc_oom"
)

var placementKeys = []string{KeyPages, KeyExpandable, KeyMaxSplit, KeyGC, KeyDivisions, keyNonSplit, keyLargeSegment, keyThrow}

// Tuning is a settings string that is known to be sound, and to hold nothing that a shell would run.
type Tuning []conf.Pair

var harmless = regexp.MustCompile(`^[\w.:,>\[\]/-]*$`)

// ParseTuning reads recorded settings. It reports false if it had to leave any out.
func ParseTuning(text string) (t Tuning, whole bool) {
	const longest = 4096 // far above all the keys together
	if len(text) > longest {
		return nil, false
	}
	pairs, err := conf.Parse(strings.TrimRight(text, ", ")) // PyTorch lets a last comma through
	for _, p := range pairs {
		if with := t.With(p.Key, p.Value, p.List...); harmless.MatchString(p.String()) && settings.Check(with.String()) == nil {
			t = with
		} else {
			err = alloc.ErrInvalid
		}
	}
	return t, err == nil
}

// With returns t with one key set.
func (t Tuning) With(key, value string, list ...conf.Pair) Tuning {
	return append(t.Without(key), conf.Pair{Key: key, Value: value, List: list})
}

// Without returns t without some keys.
func (t Tuning) Without(keys ...string) Tuning {
	return slices.DeleteFunc(slices.Clone(t), func(p conf.Pair) bool { return slices.Contains(keys, p.Key) })
}

// Untuned returns t without the keys that decide where blocks go.
func (t Tuning) Untuned() Tuning { return t.Without(placementKeys...) }

// Tuned returns only the keys that decide where blocks go.
func (t Tuning) Tuned() Tuning {
	return slices.DeleteFunc(slices.Clone(t), func(p conf.Pair) bool { return !slices.Contains(placementKeys, p.Key) })
}

// Has reports whether key is set.
func (t Tuning) Has(key string) bool {
	return slices.ContainsFunc(t, func(p conf.Pair) bool { return p.Key == key })
}

func (t Tuning) value(key string) string {
	if i := slices.IndexFunc(t, func(p conf.Pair) bool { return p.Key == key }); i >= 0 {
		return t[i].Value
	}
	return ""
}

// Expandable reports whether expandable segments are on.
func (t Tuning) Expandable() bool { return t.value(KeyExpandable) == "True" }

// Whole reports whether segalloc's pages are off.
func (t Tuning) Whole() bool { return t.value(KeyPages) == "False" }

// Fraction returns the part of the device that the settings cap the allocator at, and 0 if they do not.
func (t Tuning) Fraction() float64 {
	f, _ := strconv.ParseFloat(t.value("per_process_memory_fraction"), 64) // it is absent or sound
	return f
}

// Modelled reports whether a replay follows all of t. The model of expandable segments takes only their page size.
func (t Tuning) Modelled() bool {
	return !t.Expandable() || !t.Has(KeyMaxSplit) && !t.Has(KeyDivisions)
}

// Page returns the size of the pages of an expandable segment.
func (t Tuning) Page(small bool) device.Size {
	if small {
		return page
	}
	return t.largePage()
}

func (t Tuning) largePage() device.Size {
	if size, err := device.ParseSize(t.value(keyLargeSegment) + "MiB"); err == nil {
		return size
	}
	return largePage
}

// placement returns the keys that count under a limit. Some act only on a cap, which a replay has either way.
func (t Tuning) placement(limit Limit) string {
	if !limit.Cap {
		t = t.Without(KeyGC, keyThrow)
	}
	kept := t.Tuned()
	if t.Has(keyLeeway) { // no advice changes it, so it is not among placementKeys
		kept = kept.With(keyLeeway, t.value(keyLeeway))
	}
	return kept.String()
}

// String returns the settings string.
func (t Tuning) String() string {
	parts := make([]string, len(t))
	for i, p := range t {
		parts[i] = p.String()
	}
	return strings.Join(parts, ",")
}
