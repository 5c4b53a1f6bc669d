// The process receives its own tensors here. The tests of package ipc have a second one.
#include "harness.h"

namespace {

Block sent;

// It stands for the receivers' count, which PyTorch looks at when the allocator asks.
struct Returned : c10::FreeMemoryCallback {
  bool Execute() override { return std::exchange(sent, {}).get(); }
};

}  // namespace

namespace c10 {
REGISTER_FREE_MEMORY_CALLBACK("returned", Returned)
}

TEST(the_tensors_of_a_block_share_an_import_that_goes_after_the_work_on_it) {
  install();
  Block first = allocate(1000), second = allocate(1000);
  auto [offset, handle] = allocator().shareIpcHandle(static_cast<char*>(second.get()) + 5);
  EXPECT(offset == 1024 + 5 && allocator().shareIpcHandle(second.get()).handle == handle);
  EXPECT(allocator().shareIpcHandle(first.get()).handle != handle);
  auto import = allocator().getIpcDevPtr(handle);
  void* start = import.get();
  EXPECT(start != first.get() && fake::mappingOf(start)->size == 2 * MiB && allocator().getIpcDevPtr(handle) == import);
  fake::launch(fake::newStream(0), start);
  import.reset();
  EXPECT(!fake::mappingOf(start) && machine().used[0] == reserved());
}

TEST(an_import_that_is_dropped_during_a_capture_waits_for_its_end) {
  install();
  Block block = allocate(8);
  auto import = allocator().getIpcDevPtr(allocator().shareIpcHandle(block.get()).handle);
  void* start = import.get();
  Stream stream = beginCapture({1, 0});
  import.reset();
  EXPECT(fake::mappingOf(start));
  endCapture({1, 0}, stream);
  allocator().emptyCache();
  EXPECT(!fake::mappingOf(start));
}

TEST(a_block_that_spans_pages_is_imported_whole) {
  install("patience_ms:1");
  allocate(20 * MiB);
  Block block = allocate(200 * MiB);
  auto [offset, handle] = allocator().shareIpcHandle(block.get());
  auto import = allocator().getIpcDevPtr(handle);
  char* start = static_cast<char*>(import.get()) + offset;
  EXPECT(fake::mappingOf(start + 200 * MiB - 1) && fake::mappingOf(start + 200 * MiB - 1) != fake::mappingOf(start));
}

TEST(a_returned_block_is_freed_before_a_large_one_is_allocated) {
  install();
  sent = allocate(64 * MiB);
  void* address = sent.get();
  allocator().shareIpcHandle(address);
  EXPECT(allocate(64 * MiB).get() == address);
}

TEST(memory_from_cuda_malloc_travels_as_in_pytorch) {
  install();
  MemPool pool({0, 1}, cudaMallocSource());
  Block block = pool.allocate(8);
  auto handle = allocator().shareIpcHandle(block.get()).handle;
  auto import = allocator().getIpcDevPtr(handle);
  EXPECT(handle.size() == 66 && handle[1] == 'c' && machine().legacyImports == std::set{block.get()});
  import.reset();
  EXPECT(machine().legacyImports.empty());
}

TEST(what_cannot_be_shared_is_explained) {
  install();
  EXPECT_RAISES(allocator().shareIpcHandle(&machine()), "invalid device pointer");
  EXPECT_RAISES(allocator().getIpcDevPtr("\2e and so on"), "without expandable_segments");
  auto stale = allocator().shareIpcHandle(allocate(8).get()).handle;
  allocator().emptyCache();
  EXPECT_RAISES(allocator().getIpcDevPtr(stale), "ipc");
  EXPECT(machine().used[0] == 0);
}
