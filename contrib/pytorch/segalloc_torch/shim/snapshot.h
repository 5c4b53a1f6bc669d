// segalloc's snapshots, statistics and events in PyTorch's structures.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <unordered_map>

#include "history.h"
#include "visit.h"

namespace segalloc_torch {

using c10::cuda::CUDACachingAllocator::SegmentInfo;
using c10::cuda::CUDACachingAllocator::SnapshotInfo;
using c10::cuda::CUDACachingAllocator::TraceEntry;

struct Action {
  TraceEntry::Action value;
  const char* name;
};

inline Action actionOf(const segalloc_event& event) {
  switch (event.action) {
    case SEGALLOC_ALLOC: return {TraceEntry::ALLOC, "alloc"};
    case SEGALLOC_FREE_REQUESTED: return {TraceEntry::FREE_REQUESTED, "free_requested"};
    case SEGALLOC_FREE_COMPLETED: return {TraceEntry::FREE_COMPLETED, "free_completed"};
    case SEGALLOC_SEGMENT_ALLOC: return {TraceEntry::SEGMENT_ALLOC, "segment_alloc"};
    case SEGALLOC_SEGMENT_FREE: return {TraceEntry::SEGMENT_FREE, "segment_free"};
    case SEGALLOC_OOM: return {TraceEntry::OOM, "oom"};
    case SEGALLOC_SNAPSHOT: return {TraceEntry::SNAPSHOT, "snapshot"};
    case SEGALLOC_SEGMENT_MAP: return {TraceEntry::SEGMENT_MAP, "segment_map"};
    case SEGALLOC_SEGMENT_UNMAP: return {TraceEntry::SEGMENT_UNMAP, "segment_unmap"};
  }
  TORCH_CHECK(false, "an unknown action of segalloc's: ", int{event.action});
}

inline TraceEntry convert(const segalloc_event& event) {
  const Context& context = Context::of(event.stack);
  TraceEntry entry(actionOf(event).value, static_cast<c10::DeviceIndex>(event.ordinal),
                   event.action == SEGALLOC_OOM ? event.device_free : event.address, event.size,
                   reinterpret_cast<cudaStream_t>(event.stream), {event.pool_id[0], event.pool_id[1]}, 0,
                   context.pastStack(), context.compiledRegion);
  entry.time_.t_ = event.unix_microseconds;
  [&](auto& newer) {
    if constexpr (requires { newer.user_metadata_; }) newer.user_metadata_ = context.metadata;
  }(entry);
  return entry;
}

inline SegmentInfo convert(const segalloc_segment& segment, c10::DeviceIndex device) {
  SegmentInfo info;
  info.device = device;
  info.address = segment.address;
  info.total_size = segment.size;
  info.stream = reinterpret_cast<cudaStream_t>(segment.stream);
  info.is_large = !segment.is_small;
  info.is_expandable = segment.is_pages;
  info.owner_private_pool_id = {segment.pool_id[0], segment.pool_id[1]};
  info.context_when_allocated = Context::of(segment.stack).pastStack();
  [&](auto& newer) {  // All ranks register a pool's segments in this order.
    if constexpr (requires { newer.registration_counter; }) newer.registration_counter = static_cast<int32_t>(segment.id);
  }(info);
  return info;
}

inline void addBlock(SegmentInfo& segment, const segalloc_block& block) {
  auto& info = segment.blocks.emplace_back();
  info.size = block.size;
  info.requested_size = block.requested;
  info.allocated = block.state == SEGALLOC_ALLOCATED;
  info.active = block.state != SEGALLOC_INACTIVE;
  info.context_when_allocated = Context::of(block.stack).stack;
  segment.allocated_size += info.allocated ? block.size : 0;
  segment.active_size += info.active ? block.size : 0;
  segment.requested_size += block.requested;
}

// As in PyTorch's snapshots, a free block shows the size that was last requested at its address, if the events have it.
inline void addLastRequests(SnapshotInfo& snapshot) {
  std::unordered_map<size_t, size_t> sizes;
  for (auto& events : snapshot.device_traces) {
    for (auto& event : events) {
      if (event.action_ == TraceEntry::ALLOC) sizes[event.addr_] = event.size_;
    }
  }
  for (auto& segment : snapshot.segments) {
    size_t address = segment.address;
    for (auto& block : segment.blocks) {
      if (!block.active) block.requested_size = sizes[address];
      address += block.size;
    }
  }
}

// Takes a snapshot of all pools, or of one that is not the default.
inline SnapshotInfo takeSnapshot(Library& library, History& history, c10::MempoolId_t pool, bool withEvents) {
  SnapshotInfo all{};
  auto skipped = history.skipped();
  auto devices = c10::cuda::device_count();
  if (withEvents) all.device_traces.resize(devices);
  for (c10::DeviceIndex device = 0; device < devices; device++) {
    Visitor visitor{[&](const segalloc_segment& segment) { all.segments.push_back(convert(segment, device)); },
                    [&](const segalloc_block& block) { addBlock(all.segments.back(), block); }, nullptr};
    if (withEvents) {
      visitor.event = [&](const segalloc_event& event) {
        if (!skipped.contains(actionOf(event).name)) all.device_traces[device].push_back(convert(event));
      };
    }
    if (auto allocator = library.ifOpen(device)) visitor.visit(library, *allocator);
  }
  if (pool != c10::MempoolId_t{0, 0}) {
    std::erase_if(all.segments, [&](const SegmentInfo& segment) { return segment.owner_private_pool_id != pool; });
  }
  addLastRequests(all);
  if (withEvents) all.external_annotations = history.annotations();
  // The command segalloc knows by these first words that the file is not of PyTorch's allocator.
  all.config_metadata.last_allocator_settings = "backend:segalloc," + library.settings().text(c10::cuda::current_device());
  all.config_metadata.max_split_size = std::numeric_limits<size_t>::max();
  return all;
}

inline c10::CachingDeviceAllocator::DeviceStats convert(const segalloc_stats& from) {
  auto bySize = [](const segalloc_stat_by_size& three) {
    auto one = [](const segalloc_stat& s) { return c10::CachingAllocator::Stat{s.current, s.peak, s.allocated, s.freed}; };
    return c10::CachingAllocator::StatArray{one(three.all), one(three.small_pool), one(three.large_pool)};
  };
  c10::CachingDeviceAllocator::DeviceStats to;
  to.allocation = bySize(from.allocation);
  to.active = bySize(from.active);
  to.inactive_split = bySize(from.inactive_split);
  to.segment = bySize(from.segment);
  to.allocated_bytes = bySize(from.allocated_bytes);
  to.active_bytes = bySize(from.active_bytes);
  to.requested_bytes = bySize(from.requested_bytes);
  to.inactive_split_bytes = bySize(from.inactive_split_bytes);
  to.reserved_bytes = bySize(from.reserved_bytes);
  to.num_alloc_retries = from.num_alloc_retries;
  to.num_ooms = from.num_ooms;
  to.num_sync_all_streams = from.num_sync_all_streams;
  to.num_device_alloc = from.num_device_alloc;
  to.num_device_free = from.num_device_free;
  to.max_split_size = -1;
  return to;
}

}  // namespace segalloc_torch
