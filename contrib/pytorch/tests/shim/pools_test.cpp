#include "harness.h"

namespace {

constexpr size_t size = 64 * MiB;
constexpr Pool tree{0, 7};

std::set<void*> segmentsOf(Pool pool) {
  std::set<void*> starts;
  for (auto& segment : allocator().snapshot(pool).segments) starts.insert(reinterpret_cast<void*>(segment.address));
  return starts;
}

}  // namespace

TEST(a_mem_pool_serves_its_thread_and_keeps_its_memory_until_it_goes) {
  install();
  Block survivor;
  {
    MemPool pool({0, 1});
    void* inside = nullptr;
    inPool(pool.id, [&] {
      EXPECT(allocator().getPoolUseCount(0, pool.id) == 2);
      onAnotherThread([] { allocate(2 * size); });
      inside = allocate(size).get();
      EXPECT_RAISES(pool.allocate(8), "already recording");
    });
    allocator().emptyCache();
    EXPECT(allocator().getPoolUseCount(0, pool.id) == 1 && segmentsOf(pool.id) == std::set{inside} && reserved() == size);
    survivor = pool.allocate(8);
    allocate(size);
  }
  EXPECT(reserved() == size + 2 * MiB);  // The default pool keeps its cache.
  survivor.clear();
  allocator().emptyCache();
  EXPECT(reserved() == 0);
  EXPECT_RAISES(allocator().getPoolUseCount(0, {0, 1}), "has no pool (0, 1)");
}

TEST(the_newest_scope_decides_also_in_a_capture) {
  install();
  MemPool outer({0, 1}), inner({0, 2});
  Block first, second, third, fourth;
  inPool(outer.id, [&] {
    Stream stream = beginCapture(tree);
    first = allocate(size, stream);
    second = inner.allocate(size, stream);
    third = allocate(size, fake::newStream(0));
    endCapture(tree, stream);
    fourth = allocate(size, stream);
  });
  EXPECT(segmentsOf(tree) == std::set{first.get()} && segmentsOf(inner.id) == std::set{second.get()});
  EXPECT(segmentsOf(outer.id) == std::set{third.get(), fourth.get()});
}

TEST(a_mem_pools_own_allocator_makes_its_segments_and_frees_them_after_the_pool_has_gone) {
  install();
  Block survivor;
  {
    MemPool pool({0, 1}, cudaMallocSource());
    survivor = pool.allocate(8);
    pool.allocate(size);
    EXPECT(machine().fromCudaMalloc == segmentsOf(pool.id) && machine().used[0] == 0 && reserved() == size + 2 * MiB);
    EXPECT_RAISES(pool.allocate(2 * fake::capacity), "out of memory");
  }
  EXPECT(machine().fromCudaMalloc == std::set{survivor.get()});
  survivor.clear();
  allocator().emptyCache();
  EXPECT(machine().fromCudaMalloc.empty() && reserved() == 0);
}

TEST(a_full_gpu_borrows_from_a_mem_pool_that_allows_it) {
  install("limit:128MiB");
  MemPool keeps({0, 1}), lends({0, 2});
#if TORCH_VERSION_MINOR > 9
  allocator().setUseOnOOM(0, lends.id, true);
#else
  allocator().setUseOnOOM(0, lends.id);
#endif
  keeps.allocate(size);
  void* lent = lends.allocate(size).get();
  Block borrowed = allocate(size);
  EXPECT(borrowed.get() == lent);
  EXPECT_RAISES(allocate(size), "out of memory");
}

#if TORCH_VERSION_MINOR > 9
TEST(a_mem_pool_that_does_not_split_has_a_segment_for_each_block) {
  install();
  MemPool pool({0, 1});
  allocator().setNoSplit(0, pool.id);
  Block first = pool.allocate(4 * MiB), second = pool.allocate(4 * MiB);
  EXPECT(segmentsOf(pool.id) == std::set{first.get(), second.get()});
}

TEST(a_block_can_be_had_at_its_old_address) {
  install();
  Block first = allocate(1000), second = allocate(1000);
  void* address = second.get();
  EXPECT_RAISES(allocator().allocateWithAddress(1000, address), "has no free block");
  first.clear();
  second.clear();
  EXPECT(allocator().allocateWithAddress(1000, address).get() == address);
}
#endif

TEST(a_tree_warms_up_in_its_graphs_pool) {
  install();
  Stream stream = beginCapture(tree);
  void* scratch = allocate(size, stream).get();
  endCapture(tree, stream);
  inPool(tree, [&] { EXPECT(allocate(size / 8, stream).get() == scratch); });
  EXPECT(allocate(size, stream).get() != scratch);
}

TEST(a_checkpoint_brings_back_the_blocks_that_were_live) {
  install();
  Stream stream = beginCapture(tree);
  Block gap = allocate(1000, stream), small = allocate(1000, stream), large = allocate(size, stream), kept = allocate(8, stream);
  gap.clear();
  endCapture(tree, stream);
  std::unordered_set<void*> saved{small.get(), large.get(), kept.get()};
  auto checkpoint = allocator().getCheckpointState(0, tree);
  size_t before = allocated();
  EXPECT(allocator().checkPoolLiveAllocations(0, tree, saved));

  small.clear();
  large.clear();
  beginCapture(tree, stream);
  void* stale = allocate(size / 2, stream).release_context();
  endCapture(tree, stream);
  EXPECT(!allocator().checkPoolLiveAllocations(0, tree, saved));

  auto delta = allocator().setCheckpointPoolState(0, checkpoint);
  EXPECT(std::set(delta.ptrs_freed.begin(), delta.ptrs_freed.end()) == std::set{stale, kept.release_context()});
  EXPECT(delta.dataptrs_allocd.size() == 3 && allocator().checkPoolLiveAllocations(0, tree, saved) && allocated() == before);
  for (auto& block : delta.dataptrs_allocd) EXPECT(saved.contains(block.get()) && block.get_deleter() == allocator().raw_deleter());
  delta.dataptrs_allocd.clear();
  EXPECT(allocated() == 0);

  EXPECT_RAISES(allocator().setCheckpointPoolState(1, checkpoint), "not a checkpoint of segalloc's on GPU 1");
  for (int graph = 0; graph < 2; graph++) allocator().releasePool(0, tree);
  allocator().emptyCache();
  endCapture(tree, beginCapture(tree));
  EXPECT_RAISES(allocator().setCheckpointPoolState(0, checkpoint), "has gone");
}
