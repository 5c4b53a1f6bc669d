#include "harness.h"

namespace {

constexpr Pool own{1, 0}, another{2, 0}, handle{0, 1};
constexpr size_t size = 64 * MiB;

// Captures a graph with one temporary, and returns its address.
void* graphIn(Pool pool, Stream stream = fake::newStream(0)) {
  void* scratch = allocate(size, beginCapture(pool, stream)).get();
  endCapture(pool, stream);
  return scratch;
}

bool outlastsEmptyCache(void* address) {
  allocator().emptyCache();
  return fake::mappingOf(address);
}

// While the allocator believes in a capture, it records no events, and so such a block never comes back.
bool sharedBlocksComeBack() {
  Block block = allocate(size);
  void* address = block.get();
  allocator().recordStream(block, wrap(fake::newStream(0)));
  block.clear();
  return allocate(size).get() == address;
}

}  // namespace

TEST(a_graph_keeps_its_memory_until_it_goes) {
  install();
  for (int gpu = 0; gpu < fake::gpus; gpu++) {
    Stream stream = fake::newStream(gpu);
    void* scratch = graphIn(own, stream);
    EXPECT(allocate(size, stream).get() != scratch && outlastsEmptyCache(scratch));
    fake::launch(fake::newStream(gpu), scratch);  // a replay that the allocator cannot see
    allocator().releasePool(gpu, own);
    fake::currentGpu() = 0;
    EXPECT(fake::mappingOf(scratch) && !outlastsEmptyCache(scratch) && reserved(gpu) == 0);
  }
}

TEST(an_output_outlasts_its_graph) {
  install();
  Stream stream = beginCapture(own);
  Block output = allocate(size, stream);
  endCapture(own, stream);
  allocator().releasePool(0, own);
  EXPECT(outlastsEmptyCache(output.get()));
  output.clear();
  allocator().emptyCache();
  EXPECT(reserved() == 0);
}

TEST(a_full_gpu_takes_a_dead_graphs_memory) {
  install("limit:64MiB");
  graphIn(own);
  EXPECT_RAISES(allocate(size), "out of memory");
  allocator().releasePool(0, own);
  EXPECT(allocate(size).get());
}

TEST(a_shared_pool_goes_with_its_last_graph) {
  install();
  Stream stream = fake::newStream(0);
  for (Pool pool : {own, handle, handle}) {
    void* scratch = graphIn(pool, stream);
    EXPECT(graphIn(pool, stream) == scratch);
    allocator().releasePool(0, pool);
    EXPECT(outlastsEmptyCache(scratch));
    allocator().releasePool(0, pool);
    EXPECT(!outlastsEmptyCache(scratch));
  }
}

TEST(streams_and_threads_join_a_capture) {
  install();
  Stream user = fake::newStream(0), maker = fake::newStream(0), outside = fake::newStream(0);
  Block input = allocate(size);
  Stream origin = beginCapture(own);
  fake::capture(user, origin);
  fake::capture(maker, origin);
  void *used = input.get(), *made = nullptr, *apart = allocate(size, outside).get();
  allocator().recordStream(input, wrap(user));
  onAnotherThread([&] { made = allocate(size, maker).get(); });
  endCapture(own, origin);
  input.clear();
  EXPECT(outlastsEmptyCache(used) && outlastsEmptyCache(made) && !outlastsEmptyCache(apart));
  allocator().releasePool(0, own);
  EXPECT(!outlastsEmptyCache(used) && reserved() == 0);
}

TEST(a_graph_that_goes_during_another_capture_waits_for_its_end) {
  install();
  void* scratch = graphIn(own);
  Stream stream = beginCapture(another);
  allocator().releasePool(0, own);
  EXPECT(outlastsEmptyCache(scratch));
  endCapture(another, stream);
  EXPECT(!outlastsEmptyCache(scratch));
}

TEST(two_captures_need_two_pools) {
  install();
  Stream first = beginCapture(handle);
  void *mine = nullptr, *theirs = nullptr;
  onAnotherThread([&] {
    EXPECT_RAISES(beginCapture(handle), "another capture or scope is using this pool");
    theirs = graphIn(own);
  });
  mine = allocate(size, first).get();
  endCapture(handle, first);
  allocator().releasePool(0, handle);
  EXPECT(!outlastsEmptyCache(mine) && outlastsEmptyCache(theirs));
}

TEST(another_thread_does_not_end_a_capture_that_is_about_to_start) {
  install();
  Stream stream = fake::newStream(0);
  announceCapture(stream, own);
  onAnotherThread([] { allocate(8), allocator().emptyCache(); });
  fake::capture(stream);
  void* scratch = allocate(size, stream).get();
  fake::endCapture(stream);
  onAnotherThread([] { allocator().emptyCache(); });  // nor take a good one for a failure
  allocator().endAllocateToPool(0, own);
  EXPECT(outlastsEmptyCache(scratch));
}

TEST(a_failed_capture_that_is_not_announced_is_noticed) {
  install();
  Stream stream = beginCapture(own);
  void* scratch = allocate(size, stream).get();
  stream->invalidated = true;
  EXPECT(allocate(size, stream).get() == scratch && outlastsEmptyCache(scratch));
  fake::endCapture(stream);
  EXPECT(allocate(size, stream).get() != scratch);
  allocator().emptyCache();
  EXPECT(reserved() == 0);
}

TEST(a_capture_that_failed_before_it_allocated_is_noticed) {
  install();
  fake::endCapture(beginCapture(own));
  EXPECT(sharedBlocksComeBack());
}

TEST(a_capture_that_failed_on_a_thread_that_has_gone_is_noticed) {
  install();
  onAnotherThread([] {
    Stream stream = beginCapture(own);
    allocate(8, stream);
    fake::endCapture(stream);
  });
  EXPECT(sharedBlocksComeBack());
}

TEST(a_failed_captures_stream_can_be_closed) {
  install();
  Stream stream = beginCapture(own);
  EXPECT_HAS(segalloc_torch_close_stream(0, stream), "captur");
  fake::endCapture(stream);
  EXPECT(!segalloc_torch_close_stream(0, stream));
}

TEST(a_failed_capture_spares_the_graphs_that_share_its_pool) {
  install();
  for (Pool pool : {own, handle}) {
    void* scratch = graphIn(pool);
    fake::endCapture(beginCapture(pool));
    EXPECT(outlastsEmptyCache(scratch));
  }
}

TEST(a_failure_that_is_announced_late_waits_for_the_release) {
  install();
  Stream stream = beginCapture(own);
  void* scratch = allocate(size, stream).get();
  fake::endCapture(stream);
  allocate(8);
  allocator().endAllocateToPool(0, own);
  EXPECT(outlastsEmptyCache(scratch));
  allocator().releasePool(0, own);
  EXPECT(!outlastsEmptyCache(scratch));
  allocator().endAllocateToPool(0, own);  // the pool has gone
  allocator().releasePool(0, own);
}

TEST(a_failed_captures_late_release_spares_the_next_graph_of_its_handle) {
  install();
  announceCapture(fake::newStream(0), handle);
  allocator().emptyCache();
  void* scratch = graphIn(handle);
  allocator().endAllocateToPool(0, handle);
  allocator().releasePool(0, handle);
  EXPECT(outlastsEmptyCache(scratch));
}

TEST(the_body_of_a_conditional_node_allocates_from_the_graphs_pool) {
  install();
  Stream stream = beginCapture(own), body = fake::newStream(0);
  auto switchTo = [](Stream captured) {
    allocator().endAllocateToPool(0, own);
    allocator().beginAllocateToPool(0, own, [captured](cudaStream_t asked) { return asked == captured; });
  };
  switchTo(body);
  fake::capture(body);
  void* inBody = allocate(size, body).get();
  fake::endCapture(body);
  switchTo(stream);
  void* after = allocate(size, stream).get();
  endCapture(own, stream);
  for (int users = 3; users > 0; users--) {
    EXPECT(allocator().getPoolUseCount(0, own) == users && outlastsEmptyCache(inBody) && outlastsEmptyCache(after));
    allocator().releasePool(0, own);
  }
  EXPECT(!outlastsEmptyCache(inBody) && reserved() == 0);
}

TEST(a_capture_that_allocates_on_another_gpu_is_refused) {
  install();
  Stream origin = beginCapture(own), abroad = fake::newStream(1);
  EXPECT(allocate(size, abroad).get());
  fake::capture(abroad, origin);
  EXPECT_RAISES(allocate(size, abroad), "captured on GPU 0 cannot keep memory of GPU 1");
  endCapture(own, origin);
}

TEST(the_default_stream_cannot_be_captured) {
  install();
  EXPECT_RAISES(announceCapture(standard(0), own), "the default stream cannot be captured");
  EXPECT(sharedBlocksComeBack());
}

TEST(an_external_stream_can_be_destroyed_after_its_capture) {
  install();
  for (bool fails : {false, true}) {
    Stream stream = beginCapture(own, fake::newExternalStream(0));
    void* scratch = allocate(size, stream).get();
    fails ? fake::endCapture(stream) : endCapture(own, stream);
    EXPECT(!segalloc_torch_notice_failed_captures());
    stream->destroyed = true;
    EXPECT(outlastsEmptyCache(scratch) == !fails);
    allocator().releasePool(0, own);
    EXPECT(!outlastsEmptyCache(scratch));
  }
}

TEST(a_dead_graph_keeps_its_memory_while_the_gpu_hangs) {
  install("timeout_ms:50");
  void* scratch = graphIn(own);
  allocator().releasePool(0, own);
  machine().hung = true;
  EXPECT(outlastsEmptyCache(scratch));
  EXPECT_HAS(takeWarnings(), "work on the device");
  machine().hung = false;
  EXPECT(!outlastsEmptyCache(scratch));
}

TEST(a_block_that_another_stream_has_used_comes_back_after_the_join_if_that_is_asked_for) {
  install();
  for (bool asked : {false, true}) {
    EXPECT(!segalloc_torch_tune("", asked));
    Pool pool = asked ? own : another;
    Stream origin = beginCapture(pool), side = fake::newStream(0);
    Block block = allocate(size, origin);
    void* address = block.get();
    fake::addNode(origin);
    fake::waitInCapture(side, origin);
    fake::addNode(side);
    allocator().recordStream(block, wrap(side));
    block.clear();
    fake::addNode(origin);
    Block early = allocate(size, origin);
    EXPECT(early.get() != address);
    fake::waitInCapture(origin, side);
    fake::addNode(origin);
    EXPECT((allocate(size, origin).get() == address) == asked);
    allocator().recordStream(early, wrap(side));
    fake::addNode(side);
    early.clear();
    endCapture(pool, origin);
    EXPECT(allocated() == 0);
  }
}
