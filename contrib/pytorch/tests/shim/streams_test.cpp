#include "harness.h"

TEST(record_stream_delays_reuse) {
  install("limit:64MiB,timeout_ms:50");
  Stream side = fake::newStream(0);
  Block block = allocate(64 * MiB);
  void* address = block.get();
  fake::launch(side, address);
  allocator().recordStream(block, wrap(side));
  block.clear();
  EXPECT_RAISES(allocate(64 * MiB), "out of memory");
  fake::finish(side);
  EXPECT(allocate(64 * MiB).get() == address);
}

TEST(record_stream_ignores_what_is_not_ours) {
  install();
  int elsewhere = 0;
  allocator().recordStream(Block(&elsewhere, c10::Device(c10::kCUDA, 0)), wrap(fake::newStream(0)));
  allocator().recordStream(allocate(0), wrap(fake::newStream(0)));
  EXPECT(!machine().opened[0]);
}

TEST(empty_cache_warns_of_a_hung_stream) {
  install("timeout_ms:50");
  fake::launch(standard(0), allocate(64 * MiB).get());
  allocator().emptyCache();
  EXPECT_HAS(takeWarnings(), "emptying the cache");
  fake::finish(standard(0));
  allocator().emptyCache();
  EXPECT(reserved() == 0);
}

TEST(a_closed_stream_can_be_destroyed) {
  install();
  Stream external = fake::newExternalStream(0);
  EXPECT(!segalloc_torch_close_stream(0, external) && !machine().opened[0]);
  Block block = allocate(64 * MiB, external);
  EXPECT(!segalloc_torch_close_stream(0, external));
  external->destroyed = true;
  block.clear();
  allocator().emptyCache();
  EXPECT(reserved() == 0);
}

TEST(an_external_stream_can_be_destroyed_without_notice) {
  install("limit:128MiB");
  for (int gpu : {0, 1}) {
    Stream external = fake::newExternalStream(gpu);
    Block own = allocate(64 * MiB, external), shared = allocate(64 * MiB);
    void* address = shared.get();
    allocator().recordStream(shared, wrap(external));
    for (Block* block : {&own, &shared}) fake::launch(external, block->get());
    external->destroyed = true;
    own.clear();
    shared.clear();
    EXPECT(allocate(128 * MiB).get() && external->done == 2 && !fake::mappingOf(address));
    allocator().emptyCache();
    EXPECT(reserved(0) == 0 && reserved(1) == 0);
  }
}

TEST(another_gpus_external_stream_gives_a_block_back_when_it_is_next_named_unless_it_is_a_new_one) {
  install();
  for (bool isNew : {false, true}) {
    Stream external = fake::newExternalStream(1);
    Block block = allocate(64 * MiB);
    fake::launch(external, block.get());
    allocator().recordStream(block, wrap(external));
    block.clear();
    isNew ? fake::reuseHandle(external) : fake::finish(external);
    allocate(8, external);
    EXPECT(allocated() == (isNew ? 64 * MiB : 0));
  }
}

TEST(the_wait_for_another_gpus_stream_has_a_bound) {
  install("timeout_ms:50");
  Block block = allocate(64 * MiB);
  fake::launch(standard(1), block.get());
  allocator().recordStream(block, wrap(standard(1)));
  block.clear();
  allocator().emptyCache();
  EXPECT_HAS(takeWarnings(), "stopped waiting for a stream of another GPU");
  EXPECT(allocated() == 64 * MiB);
}

TEST(a_small_block_comes_back_as_soon_as_the_other_stream_has_finished) {
  install();
  Stream side = fake::newStream(0);
  Block block = allocate(8);
  void* address = block.get();
  fake::launch(side, address);
  allocator().recordStream(block, wrap(side));
  block.clear();
  EXPECT(allocate(8).get() != address);
  fake::finish(side);
  EXPECT(allocate(8).get() == address);
}

TEST(threads_share_both_gpus) {
  install();
  std::vector<Stream> streams;
  for (int i = 0; i < 4; i++) streams.push_back(fake::newStream(i % fake::gpus));
  std::vector<std::thread> threads;
  for (Stream own : streams) {
    threads.emplace_back([&, own] {
      for (size_t i = 0; i < 500; i++) {
        Block block = allocate((i % 7 + 1) * MiB, own);
        allocator().recordStream(block, wrap(streams[i % streams.size()]));
        if (i % 100 == 0) allocator().emptyCache();
      }
    });
  }
  for (auto& thread : threads) thread.join();
  allocator().emptyCache();
  EXPECT(machine().used[0] == 0 && machine().used[1] == 0 && machine().runtimeEvents == 0);
}
