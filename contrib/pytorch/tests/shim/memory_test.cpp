#include <c10/util/ThreadLocalDebugInfo.h>

#include "harness.h"

static std::string outOfMemory(size_t size) {
  return errorOf<c10::OutOfMemoryError>([&] { allocate(size); });
}

TEST(installing_replaces_the_allocator) {
  install();
  EXPECT(allocator().name() == "segalloc");
  EXPECT(c10::GetAllocator(c10::kCUDA) == &allocator());
}

TEST(installing_after_cuda_has_started_changes_nothing) {
  allocator().init(fake::gpus);
  EXPECT_HAS(segalloc_torch_install(libraryPath(), ""), "before the first use of CUDA");
  EXPECT(allocator().name() == "native");
}

TEST(a_bad_setting_is_raised_at_each_use) {
  install("polcy:lean");
  for (int i = 0; i < 2; i++) EXPECT_RAISES(allocate(1), "did you mean policy");
  allocator().emptyCache();
}

TEST(a_missing_library_is_raised) {
  EXPECT(!segalloc_torch_install((std::string(libraryPath()) + ".gone").c_str(), ""));
  EXPECT_RAISES(allocate(1), "cannot load segalloc");
}

TEST(statistics_and_empty_cache) {
  install();
  Block large = allocate(100 * MiB), small = allocate(1000), nothing = allocate(0);
  EXPECT(!nothing.get() && fake::mappingOf(large.get()));
  auto stats = allocator().getDeviceStats(0);
  EXPECT(stats.allocation[0].current == 2 && stats.segment[0].current == 2 && stats.num_device_alloc == 2);
  EXPECT(stats.requested_bytes[1].current == 1000 && stats.allocated_bytes[1].current == 1024);
  EXPECT(stats.allocated_bytes[2].current == 100 * MiB && reserved() == machine().used[0]);

  large.clear();
  EXPECT(allocated() == 1024 && reserved() > 100 * MiB);
  small.clear();
  allocator().emptyCache();
  EXPECT(reserved() == 0 && machine().used[0] == 0);
  auto bytes = [] { return allocator().getDeviceStats(0).allocated_bytes[2]; };
  EXPECT(bytes().peak == 100 * MiB);
  allocator().resetPeakStats(0);
  EXPECT(bytes().peak == 0 && bytes().freed == 100 * MiB);
  allocator().resetAccumulatedStats(0);
  EXPECT(bytes().freed == 0);
}

TEST(segallocs_own_counters) {
  install();
  for (size_t size = 100; size <= 400; size += 100) allocate(size * MiB);
  int64_t reclaims = -1, handovers = -1;
  EXPECT(!segalloc_torch_counters(0, &reclaims, &handovers));
  EXPECT(reclaims > 0 && handovers == 0);
  EXPECT_HAS(segalloc_torch_counters(-1, &reclaims, &handovers), "invalid device");
}

TEST(a_block_that_spans_pages_is_like_any_other) {
  install("patience_ms:1");
  allocate(20 * MiB);  // Its idle segment is too small for the next request, so the pool turns to pages.
  Block block = allocate(200 * MiB);
  char* first = static_cast<char*>(block.get());
  char* last = first + 200 * MiB - 1;
  EXPECT(fake::mappingOf(first) && fake::mappingOf(last) && fake::mappingOf(first) != fake::mappingOf(last));
  EXPECT(allocated() == 200 * MiB && reserved() == machine().used[0]);
  allocator().enablePeerAccess(1, 0);
  EXPECT(fake::mappingOf(first)->readers.contains(1) && fake::mappingOf(last)->readers.contains(1));

  Stream side = fake::newStream(0);
  allocator().recordStream(block, wrap(side));
  fake::launch(side, last);
  block.clear();
  EXPECT(allocate(200 * MiB).get() != first);
  fake::finish(side);
  allocator().emptyCache();
  EXPECT(reserved() == 0 && machine().used[0] == 0 && machine().mappings.empty());
}

TEST(out_of_memory_explains_and_loses_nothing) {
  install();
  Block most = allocate(900 * MiB);
  std::string message = outOfMemory(200 * MiB);
  EXPECT(message.starts_with("CUDA out of memory. Tried to allocate 200.00 MiB. GPU 0 has a total capacity of "));
  EXPECT_HAS(message, "cannot allocate 200 MiB");
  EXPECT_HAS(message, "really full");
  onAnotherThread([] { EXPECT_HAS(outOfMemory(300 * MiB), "cannot allocate 300 MiB"); });
  EXPECT(allocated() == 900 * MiB && allocator().getDeviceStats(0).num_ooms == 2);
  most.clear();
  EXPECT(allocate(1000 * MiB).get());
}

TEST(the_lower_of_the_fraction_and_the_limit_applies) {
  install("limit:512MiB");
  allocator().setMemoryFraction(0.25, 0);
  EXPECT_HAS(outOfMemory(300 * MiB), "cannot allocate 300 MiB under a limit of 256 MiB");
  for (double fraction : {0.7, 1.0}) {
    allocator().setMemoryFraction(fraction, 0);
    EXPECT(allocator().getMemoryFraction(0) == fraction && allocator().getMemoryFraction(1) == 1);
    EXPECT_HAS(outOfMemory(600 * MiB), "under a limit of 512 MiB");
    EXPECT(allocate(300 * MiB).get());
  }
  allocator().setMemoryFraction(0, 1);
  EXPECT_RAISES(allocate(1, standard(1)), "out of memory");
  EXPECT_RAISES(allocator().setMemoryFraction(1.5, 0), "from 0 to 1");
}

TEST(the_fraction_leaves_other_settings_alone) {
  setenv("SEGALLOC_CONF", "policy:torch,roundup_power2_divisions:2,history:5", 1);
  install();
  EXPECT(!segalloc_torch_record_history(100));
  allocate(777);
  allocator().setMemoryFraction(0.5, 0);
  Block rounded = allocate(33 * MiB);
  EXPECT(allocated() == 48 * MiB);
  EXPECT_HAS(snapshot(), "\"size\":777");
}

TEST(cudnn_is_told_what_could_be_had) {
  install();
  Block live = allocate(100 * MiB);
  allocate(200 * MiB);
  size_t largest = 0;
  allocator().cacheInfo(0, &largest);
  EXPECT(largest == 924 * MiB);
  allocator().setMemoryFraction(0.5, 0);
  allocator().cacheInfo(0, &largest);
  EXPECT(largest == 412 * MiB);
}

TEST(the_profiler_sees_allocations) {
  struct Profiler : c10::MemoryReportingInfoBase {
    std::vector<int64_t> seen;
    bool memoryProfilingEnabled() const override { return true; }
    void reportMemoryUsage(void*, int64_t change, size_t total, size_t, c10::Device) override {
      seen.insert(seen.end(), {change, static_cast<int64_t>(total)});
    }
  };
  install();
  auto profiler = std::make_shared<Profiler>();
  c10::DebugInfoGuard guard(c10::DebugInfoKind::PROFILER_STATE, profiler);
  allocate(512);
  EXPECT(profiler->seen == std::vector<int64_t>{512, 512, -512, 0});
}

TEST(raw_blocks_are_checked) {
  install();
  EXPECT_RAISES(allocator().raw_delete(&machine()), "invalid device pointer");
  void* block = allocator().raw_alloc(1000);
  EXPECT(allocated() == 1024);
  EXPECT_RAISES(allocator().raw_delete(static_cast<char*>(block) + 1), "invalid device pointer");
  allocator().raw_delete(block);
  EXPECT_RAISES(allocator().raw_delete(block), "invalid device pointer");
  allocator().raw_delete(allocator().raw_alloc(0));
  EXPECT(allocated() == 0);
}

TEST(the_settings_come_after_the_variable) {
  setenv("SEGALLOC_CONF", "leeway:0.1", 1);
  install("limit:1GiB");
  EXPECT_HAS(snapshot(), "leeway:0.1,limit:1GiB");
}

TEST(observers_are_told_of_a_lack_of_memory_and_may_take_a_snapshot) {
  install();
  Block most = allocate(900 * MiB);
  std::vector<size_t> told;
  allocator().attachOutOfMemoryObserver([&](int64_t gpu, size_t size, size_t allowed, size_t free) {
    told = {static_cast<size_t>(gpu), size, allowed, free, allocator().snapshot().segments.size()};
  });
  EXPECT_HAS(outOfMemory(200 * MiB), "really full");
  EXPECT(told == std::vector<size_t>{0, 200 * MiB, fake::capacity, 124 * MiB, 1});
  EXPECT_HAS(outOfMemory(size_t{1} << 62), "Tried to allocate more than 1EB memory");
}

TEST(pytorchs_tuning_applies_until_segallocs_settings_differ) {
  install("policy:torch,per_process_memory_fraction:0.5");
  EXPECT(!segalloc_torch_tune("roundup_power2_divisions:2,per_process_memory_fraction:0.25", false));
  EXPECT(allocator().getMemoryFraction(0) == 0.5);
  Block rounded = allocate(33 * MiB);
  EXPECT(allocated() == 48 * MiB);
  EXPECT(!segalloc_torch_tune("", false));
  Block exact = allocate(34 * MiB);
  EXPECT(allocated() == (48 + 34) * MiB);
}

TEST(without_the_cache_each_block_is_from_cuda_malloc) {
  install();
  Block cached = allocate(8);
  allocator().enable(false);
  Block alone = allocate(8);
  void* raw = allocator().raw_alloc(8);
  allocator().recordStream(alone, wrap(fake::newStream(0)));
  EXPECT(!allocator().isEnabled() && machine().fromCudaMalloc.size() == 2 && allocated() == 512);
  EXPECT_HAS(outOfMemory(2 * fake::capacity), "CUDA out of memory.");
  cached.clear();
  allocator().enable(true);
  alone.clear();
  allocator().raw_delete(raw);
  EXPECT(machine().fromCudaMalloc.empty() && allocated() == 0);
}

TEST(the_variable_turns_the_cache_off_for_good) {
  install();
  setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", 1);
  Block first = allocate(8);
  allocator().enable(true);
  Block second = allocate(8);
  EXPECT(!allocator().isEnabled() && machine().fromCudaMalloc.size() == 2 && reserved() == 0);
}

TEST(the_base_allocation_is_the_segment_or_else_the_block_that_spans_pages) {
  install("patience_ms:1");
  Block first = allocate(8), second = allocate(8);
  size_t size = 0;
  EXPECT(allocator().getBaseAllocation(second.get(), &size) == first.get() && size == 2 * MiB);
  allocate(20 * MiB);
  Block spanning = allocate(200 * MiB);
  EXPECT(allocator().getBaseAllocation(static_cast<char*>(spanning.get()) + 100 * MiB, &size) == spanning.get() && size == 200 * MiB);
  EXPECT_RAISES(allocator().getBaseAllocation(&size, nullptr), "invalid device pointer");
}
