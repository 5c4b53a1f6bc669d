// The end of a capture while another thread's frees are stuck. These tests drive class Scopes
// itself, since only there can the library be made to answer SEGALLOC_BUSY at will.
#include "../../segalloc_torch/shim/scopes.h"
#include "harness.h"

namespace {

constexpr segalloc_torch::PoolKey key{0, {1, 0}};

bool stuck = true;
int tries = 0;
decltype(&segalloc_capture_end) realEnd;

segalloc_status endUnlessStuck(segalloc_allocator allocator, segalloc_graph graph) {
  EXPECT(++tries < 100);
  return stuck ? SEGALLOC_BUSY : realEnd(allocator, graph);
}

// A capture with one temporary, which has just stopped on the GPU.
struct StoppedCapture {
  segalloc_torch::Library library{libraryPath(), ""};
  segalloc_torch::Pools pools{library};
  segalloc_torch::Scopes scopes{library, pools};
  segalloc_allocator memory = library.open(0);
  Stream stream = fake::newStream(0);
  void* scratch;

  StoppedCapture() {
    realEnd = std::exchange(const_cast<segalloc_torch::Calls*>(library.operator->())->capture_end, endUnlessStuck);
    library.check(library->stream_keep(memory, stream));  // Class Allocator does this before a capture.
    scopes.begin(key, stream, [](cudaStream_t) { return false; });
    fake::capture(stream);
    scratch = take();
    library.check(library->free_later(scratch));
    fake::endCapture(stream);
  }

  void* take() {
    void* block = nullptr;
    auto pool = scopes.notice(0, stream);
    library.check(library->pool_alloc(memory, pool, 64 * MiB, stream, &block));
    return block;
  }

  bool collect() {
    scopes.noticeFailures();
    return pools.collect();
  }
};

}  // namespace

TEST(an_end_that_is_held_up_waits_once_and_is_made_later) {
  StoppedCapture c;
  c.scopes.end(key);
  EXPECT(tries == 1 && !takeWarnings().empty());
  EXPECT(errorOf<c10::Error>([&] { c.take(); }) != "no error" && tries == 2);
  stuck = false;
  EXPECT(c.take() != c.scratch && tries == 3);
  EXPECT(!c.collect() && tries == 3);  // the graph is a good one, and lives
  c.pools.release(key);
  EXPECT(c.collect());
}

TEST(a_failed_capture_whose_end_is_held_up_is_still_collected) {
  StoppedCapture c;
  EXPECT(errorOf<c10::Error>([&] { c.collect(); }) != "no error" && tries == 1);
  stuck = false;
  EXPECT(c.collect() && tries == 2);
}
