package conf

// Effective returns the keys that can have an effect, each with its values if they are words.
// A test in package alloc holds it to what the allocator takes.
func Effective() map[string][]string {
	booleans := []string{"True", "False"}
	return map[string][]string{
		"policy": {"lean", "tight", "torch"}, "limit": nil, "per_process_memory_fraction": nil,
		"timeout_ms": nil, "patience_ms": nil, "leeway": nil, "history": nil, "stacks": booleans, "debug": booleans,
		"large_segment_size_mb": nil, "max_split_size_mb": nil, "max_non_split_rounding_mb": nil,
		"garbage_collection_threshold": nil, "roundup_power2_divisions": nil, "throw_on_cudamalloc_oom": booleans,
		"pinned_max_round_threshold_mb": nil, "pinned_max_cached_size_mb": nil, "pinned_reserve_segment_size_mb": nil,
	}
}
