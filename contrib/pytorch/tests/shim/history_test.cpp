#include "../fakes/traceback.h"
#include "harness.h"

using c10::cuda::CUDACachingAllocator::RecordContext;
using c10::cuda::CUDACachingAllocator::TraceEntry;

namespace {

using Lines = std::vector<std::pair<TraceEntry::Action, int>>;

void record(RecordContext level, size_t events = 1000, bool clear = false, [[maybe_unused]] std::vector<std::string> skipped = {}) {
#if TORCH_VERSION_MINOR > 9
  allocator().recordHistory(events > 0, fake::gather, events, level, clear, skipped);
#else
  allocator().recordHistory(events > 0, fake::gather, events, level, clear);
#endif
}

Lines linesOfEvents() {
  auto taken = allocator().snapshot();
  Lines lines;
  for (auto& event : taken.device_traces.at(0)) lines.emplace_back(event.action_, fake::lineOf(event.context_));
  return lines;
}

// Allocates a block at line 10, frees it at line 20, and empties the cache at line 30.
void liveAndDie() {
  fake::line = 10;
  Block block = allocate(64 * MiB);
  fake::line = 20;
  block.clear();
  fake::line = 30;
  allocator().emptyCache();
}

Lines lifeWith(int allocated, int freed, int emptied) {
  return {{TraceEntry::SEGMENT_ALLOC, allocated}, {TraceEntry::ALLOC, allocated}, {TraceEntry::FREE_REQUESTED, freed},
          {TraceEntry::FREE_COMPLETED, freed},    {TraceEntry::SEGMENT_FREE, emptied}};
}

}  // namespace

TEST(events_have_the_stacks_that_are_asked_for) {
  install();
  for (auto [level, want] : {std::pair{RecordContext::ALL, lifeWith(10, 20, 30)}, {RecordContext::ALLOC, lifeWith(10, 0, 0)},
                             {RecordContext::STATE, lifeWith(0, 0, 0)}, {RecordContext::NEVER, lifeWith(0, 0, 0)}}) {
    record(level, 1000, true);
    liveAndDie();
    EXPECT(allocator().isHistoryEnabled() && linesOfEvents() == want);
  }
}

TEST(a_snapshot_has_each_segment_and_block) {
  install("policy:tight");
  Block early = allocate(8);
  record(RecordContext::STATE);
  fake::line = 10;
  Stream side = fake::newStream(1), user = fake::newStream(1);
  Block live = allocate(1000, side), pending = allocate(3000, side);
  fake::launch(user, pending.get());
  allocator().recordStream(pending, wrap(user));
  pending.clear();
  record(RecordContext::NEVER, 0);

  auto taken = allocator().snapshot();
  EXPECT(!allocator().isHistoryEnabled() && taken.segments.size() == 2 && taken.device_traces.at(1).empty());
  EXPECT(!taken.segments[0].blocks[0].context_when_allocated);
  auto& segment = taken.segments[1];
  EXPECT(segment.device == 1 && segment.stream == side && segment.address == reinterpret_cast<size_t>(live.get()) && !segment.is_large);
  EXPECT(segment.total_size == 2 * MiB && segment.allocated_size == 1024 && segment.active_size == 4096 && segment.requested_size == 4000);
  EXPECT(segment.blocks.size() == 3 && segment.blocks[1].active && !segment.blocks[1].allocated && !segment.blocks[2].active);
  EXPECT(!segment.context_when_allocated && fake::lineOf(segment.blocks[0].context_when_allocated) == 10);
  EXPECT(taken.config_metadata.last_allocator_settings.starts_with("backend:segalloc,"));
  EXPECT_HAS(taken.config_metadata.last_allocator_settings, "policy:tight");
}

TEST(a_segment_has_its_stack_if_events_have_theirs) {
  install();
  record(RecordContext::ALLOC);
  fake::line = 10;
  allocate(1000);
  EXPECT(fake::lineOf(allocator().snapshot().segments.at(0).context_when_allocated) == 10);
}

TEST(a_free_block_shows_its_last_request) {
  install();
  record(RecordContext::NEVER);
  allocate(1000);
  auto segment = allocator().snapshot().segments.at(0);
  EXPECT(segment.blocks.at(0).requested_size == 1000 && segment.requested_size == 0);
}

TEST(segallocs_own_dump_has_the_frames) {
  install();
  record(RecordContext::ALL);
  liveAndDie();
  for (std::string line : {"10", "20", "30"}) {
    EXPECT_HAS(snapshot(), R"("frames":[{"name":"step","filename":"train.py","line":)" + line + R"(},{"name":"main","filename":"train.py","line":1}])");
  }
}

TEST(recording_again_keeps_the_events_unless_it_is_to_clear_them) {
  install();
  record(RecordContext::ALL);
  liveAndDie();
  record(RecordContext::NEVER);
  EXPECT(linesOfEvents() == lifeWith(10, 20, 30));
  record(RecordContext::ALL, 1);
  liveAndDie();
  EXPECT(linesOfEvents() == Lines{{TraceEntry::SEGMENT_FREE, 30}});
  record(RecordContext::ALL, 1, true);
  EXPECT(linesOfEvents().empty());
}

TEST(the_stacks_of_dropped_events_are_freed) {
  install();
  record(RecordContext::ALL, 100);
  constexpr int pairs = 150000;
  for (int i = 0; i < pairs; i++) allocate(8);
  EXPECT(fake::tracebacks < pairs);
}

TEST(events_have_their_annotations_and_compiled_regions) {
  install();
  allocator().recordAnnotation({{"name", "before"}});
  record(RecordContext::NEVER);
  allocator().recordAnnotation({{"name", "forward"}});
  std::string region = "Torch-Compiled Region: 0/0";
  allocator().pushCompileContext(region);
  Block block = allocate(8);
  allocator().popCompileContext();
  block.clear();
  auto taken = allocator().snapshot();
  auto& events = taken.device_traces[0];
  EXPECT(events[1].compile_context_ == region && events[2].compile_context_ == "N/A");
  EXPECT(taken.external_annotations.size() == 1 && taken.external_annotations[0].metadata_["name"] == "forward");
  EXPECT(std::abs(events[1].time_.t_ - taken.external_annotations[0].time_.t_) < 10'000'000);
}

#if TORCH_VERSION_MINOR > 9
TEST(events_have_their_metadata_and_some_actions_are_skipped) {
  install();
  record(RecordContext::NEVER, 1000, false, {"alloc", "free_requested"});
  allocator().setUserMetadata("step 3");
  liveAndDie();
  auto taken = allocator().snapshot();
  EXPECT(allocator().getUserMetadata() == "step 3" && taken.device_traces[0].size() == 3);
  for (auto& event : taken.device_traces[0]) EXPECT(event.user_metadata_ == "step 3");
  EXPECT(allocator().snapshot({0, 0}, false).device_traces.empty());
}
#endif

TEST(a_tracker_is_told_of_a_segment_while_it_is_mapped) {
  install();
  std::vector<std::tuple<TraceEntry::Action, int, size_t, Pool>> told;
  allocator().attachAllocatorTraceTracker([&](const TraceEntry& event) {
    EXPECT(fake::mappingOf(reinterpret_cast<void*>(event.addr_)));
    told.emplace_back(event.action_, event.device_, event.size_, event.mempool_);
  });
  MemPool({0, 3}).allocate(64 * MiB);
  allocate(8, standard(1));
  EXPECT(told == decltype(told){{TraceEntry::SEGMENT_ALLOC, 0, 64 * MiB, {0, 3}},
                                {TraceEntry::SEGMENT_FREE, 0, 64 * MiB, {0, 3}},
                                {TraceEntry::SEGMENT_ALLOC, 1, 2 * MiB, {0, 0}}});
}
