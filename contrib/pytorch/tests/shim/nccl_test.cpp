#include "../fakes/nccl.h"

#include "harness.h"

using fake::ProcessGroup;
using Calls = std::vector<std::string>;

namespace {

constexpr size_t size = 16 * MiB;

void installWithHook(const std::string& settings = "") {
  setenv("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "1", 1);
  install(settings);
}

// Gathers the first half of a block into all of it, and reports whether NCCL has found that very block registered.
bool gathersWithoutCopy(ProcessGroup& group, const Block& block, Stream stream = nullptr) {
  EXPECT(group.allGather(block.get(), block.get(), size / 2, stream));
  auto& launch = group.comm.launches.back();
  return launch.receive == block.get() && launch.sendRegistered && launch.receiveRegistered;
}

void* outside(size_t bytes) {
  void* start = nullptr;
  EXPECT(cudaMalloc(&start, bytes) == cudaSuccess);
  return start;
}

}  // namespace

TEST(without_the_hook_nothing_is_registered_or_copied) {
  install();
  ProcessGroup group;
  EXPECT(group.allGather(outside(size), outside(2 * size), size) && !machine().opened[0]);
  EXPECT(!gathersWithoutCopy(group, allocate(size)) && machine().copies.empty() && machine().registered.empty());
  group.abort();
  EXPECT(group.comm.calls == Calls{"abort"} && !std::getenv("NCCL_LOCAL_REGISTER"));
}

TEST(the_hook_registers_old_and_new_segments_of_its_gpu_until_they_go) {
  installWithHook();
  Block before = allocate(size);
  ProcessGroup first, second;
  Block after = allocate(64 * MiB), abroad = allocate(size, standard(1));
  for (auto* group : {&first, &second}) {
    EXPECT(group->comm.registered.size() == 2 && gathersWithoutCopy(*group, before) && gathersWithoutCopy(*group, after));
  }
  after.clear();
  allocator().emptyCache();
  EXPECT(machine().registered.size() == 2 && reserved() == size);
  first.destroy();
  EXPECT(first.comm.calls == Calls{"deregister", "finalize", "deregister", "destroy"} && machine().registered.size() == 1);
  EXPECT(std::string(std::getenv("NCCL_NVLS_UB_SIZE")) == "0");

  // The hook now throws for the first group, and never gets to the second.
  EXPECT(gathersWithoutCopy(second, allocate(64 * MiB)));
  Stream stream = beginCapture({1, 0});
  EXPECT(gathersWithoutCopy(second, allocate(size, stream), stream));
  endCapture({1, 0}, stream);
  EXPECT_HAS(takeWarnings(), "an allocator hook has failed");
}

TEST(the_hook_keeps_segments_whole) {
  installWithHook("patience_ms:1");
  allocate(20 * MiB);
  Block block = allocate(200 * MiB);
  EXPECT(fake::mappingOf(block.get())->size >= 200 * MiB);
}

TEST(no_segment_is_missed_or_left_while_a_group_is_seeded) {
  installWithHook();
  Block goes = allocate(64 * MiB), comes;
  ProcessGroup group([&] {
    comes = allocate(size);
    goes.clear();
    allocator().emptyCache();
  });
  EXPECT(gathersWithoutCopy(group, comes) && group.comm.registered.size() == 1);
  comes.clear();
  allocator().emptyCache();
  EXPECT(machine().registered.empty() && reserved() == 0);
  EXPECT_HAS(takeWarnings(), "Segment is not registered");
}

TEST(segments_come_and_go_while_another_thread_launches) {
  installWithHook();
  ProcessGroup group;
  Block kept = allocate(size);
  std::atomic<bool> done{false};
  std::thread other([&, stream = fake::newStream(0)] {
    for (size_t i = 0; i < 200; i++) {
      allocate((i % 9 + 2) * MiB, stream);
      allocator().emptyCache();
    }
    done = true;
  });
  while (!done) {
    EXPECT(gathersWithoutCopy(group, kept));
    EXPECT(group.together([&] { group.allGather(kept.get(), kept.get(), 8); }));
  }
  other.join();
  EXPECT(allocator().getDeviceStats(0).num_device_free == 200 && group.comm.registered.size() == 1);
}

TEST(a_segment_that_is_made_within_a_group_is_registered_before_its_end) {
  installWithHook();
  ProcessGroup group;
  Block first, second;
  EXPECT(group.together([&] {
    for (Block* block : {&first, &second}) {
      *block = allocate(64 * MiB);
      group.allGather(block->get(), block->get(), size);
    }
  }));
  EXPECT(group.comm.launches.size() == 2 && group.comm.launches[1].receiveRegistered && machine().copies.empty());
}

TEST(a_block_is_not_reused_under_a_collective) {
  installWithHook("patience_ms:1");
  ProcessGroup group;
  Stream stream = fake::newStream(0);
  Block block = allocate(size);
  void* address = block.get();
  EXPECT(gathersWithoutCopy(group, block, stream));
  block.clear();
  EXPECT(allocate(size).get() != address);
  fake::finish(stream);
  allocator().emptyCache();
  EXPECT(reserved() == 0);
}

TEST(a_buffer_that_cannot_be_registered_is_staged) {
  installWithHook();
  ProcessGroup group;
  Block own = allocate(2 * size);
  char* foreign = static_cast<char*>(outside(2 * size));
  using Copies = decltype(machine().copies);
  auto launched = [&] {
    auto launch = group.comm.launches.back();
    EXPECT(launch.sendRegistered && launch.receiveRegistered);
    return launch;
  };

  EXPECT(group.allGather(foreign, own.get(), size));
  EXPECT(launched().receive == own.get() && std::exchange(machine().copies, {}) == Copies{{foreign, launched().send}});

  EXPECT(group.together([&] {
    group.allGather(own.get(), foreign, size);
    EXPECT(machine().copies.empty());
  }));
  EXPECT(launched().send == own.get() && std::exchange(machine().copies, {}) == Copies{{launched().receive, foreign}});

  EXPECT(group.allGather(foreign + size, foreign, size));  // It stays in place.
  EXPECT(launched().send == static_cast<char*>(launched().receive) + size);
  EXPECT(machine().copies == Copies{{foreign + size, launched().send}, {launched().receive, foreign}});
  EXPECT(allocated() == 2 * size);
}

TEST(a_block_that_spans_pages_from_before_the_hook_is_staged) {
  install("patience_ms:1");
  allocate(20 * MiB);
  Block block = allocate(200 * MiB);
  setenv("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "1", 1);
  ProcessGroup group;
  EXPECT(group.allGather(block.get(), block.get(), 100 * MiB));
  EXPECT(group.comm.launches[0].receiveRegistered && machine().copies.size() == 2);
}

TEST(an_operation_that_cannot_be_staged_fails_with_its_group) {
  installWithHook("limit:16MiB");
  ProcessGroup group;
  Block own = allocate(size);
  EXPECT(!group.together([&] {
    EXPECT(group.allGather(own.get(), own.get(), 8));
    EXPECT(!group.allGather(own.get(), outside(size), 8));
  }));
  EXPECT_HAS(takeWarnings(), "out of memory");
  EXPECT(group.comm.launches.empty() && gathersWithoutCopy(group, own));
}

TEST(an_abort_frees_a_blocked_launch_and_revokes_before_it_deregisters) {
  installWithHook();
  ProcessGroup group;
  Block block = allocate(size);
  group.comm.launchesBlock = true;
  std::thread launcher([&] {
    c10::WarningUtils::WarningHandlerGuard quiet(warningHandler());
    EXPECT(!group.allGather(block.get(), block.get(), 8));
  });
  while (!group.comm.blocked) std::this_thread::yield();
  Block meanwhile = allocate(64 * MiB);
  group.abort();
  launcher.join();
  EXPECT_HAS(takeWarnings(), "aborted");
  EXPECT(group.comm.calls.front() == "revoke" && group.comm.calls.back() == "abort" && machine().registered.empty());
}

TEST(a_failed_registration_fails_the_launches_and_not_the_allocation) {
  installWithHook();
  ProcessGroup group;
  EXPECT(gathersWithoutCopy(group, allocate(size)));
  group.comm.refusesRegistrations = true;
  Block block = allocate(64 * MiB);
  EXPECT(!group.allGather(block.get(), block.get(), 8));
  EXPECT(!group.together([&] { group.allGather(block.get(), block.get(), 8); }));
  EXPECT_HAS(takeWarnings(), "cannot register");
  EXPECT(group.comm.launches.size() == 1);
  group.abort();
  takeWarnings();
  EXPECT(machine().registered.empty());
}

TEST(where_nvls_can_hang_only_a_pools_own_memory_is_registered) {
  machine().multicast = true;
  machine().ncclVersion = 22809;
  installWithHook();
  ProcessGroup group;
  MemPool plain({0, 1}), own({0, 2}, cudaMallocSource());
  EXPECT(!gathersWithoutCopy(group, allocate(size)) && !gathersWithoutCopy(group, plain.allocate(size)));
  EXPECT_HAS(takeWarnings(), "NVLS can hang");
  EXPECT(gathersWithoutCopy(group, own.allocate(size)) && machine().registered.size() == 1 && machine().copies.empty());
}

TEST(a_newer_nccl_registers_everything_despite_nvls) {
  machine().multicast = true;
  installWithHook();
  ProcessGroup group;
  EXPECT(gathersWithoutCopy(group, allocate(size)));
}

TEST(an_nccl_that_is_too_old_registers_nothing) {
  machine().ncclVersion = 22602;
  installWithHook();
  ProcessGroup group;
  EXPECT(!gathersWithoutCopy(group, allocate(size)));
  EXPECT_HAS(takeWarnings(), "registers no memory");
  group.destroy();
}

TEST(a_mem_pool_is_registered_by_itself_and_its_blocks_come_back_at_once) {
  install();
  ProcessGroup group;
  MemPool pool({0, 1});
  Block before = pool.allocate(size), ordinary = allocate(size);
  group.registerPool(pool.id);
  Block after = pool.allocate(size);
  Stream stream = fake::newStream(0);
  EXPECT(group.comm.registered.size() == 2 && gathersWithoutCopy(group, before) && gathersWithoutCopy(group, after, stream));
  EXPECT(!gathersWithoutCopy(group, ordinary) && machine().copies.empty());
  void* address = after.get();
  after.clear();
  EXPECT(pool.allocate(size).get() == address);
  fake::finish(stream);
  group.deregisterPool(pool.id);
  EXPECT(!gathersWithoutCopy(group, before) && machine().registered.empty());
}

TEST(unfinished_work_holds_up_only_the_operations_on_a_pool_that_has_been_deregistered) {
  install("timeout_ms:50");
  ProcessGroup group;
  MemPool pool({0, 1});
  Block inside = pool.allocate(size), ordinary = allocate(size);
  group.registerPool(pool.id);
  Stream stream = fake::newStream(0);
  EXPECT(!gathersWithoutCopy(group, ordinary, stream));
  group.deregisterPool(pool.id);
  EXPECT(!gathersWithoutCopy(group, ordinary) && !group.allGather(inside.get(), inside.get(), 8));
  EXPECT_HAS(takeWarnings(), "deadline");
  fake::finish(stream);
  EXPECT(!gathersWithoutCopy(group, inside) && machine().registered.empty());
}

TEST(a_hook_that_throws_leaves_no_window_behind_and_no_mem_pool_without_one) {
  installWithHook();
  ProcessGroup first, second;
  {
    MemPool pool({0, 1});
    second.registerPool(pool.id, true);
    Block block = pool.allocate(size);
    first.destroy();
    EXPECT_RAISES(pool.allocate(size), "communicator was aborted");
    EXPECT(second.comm.windows.size() == 1 && allocated() == size);
  }
  EXPECT(second.comm.windows.empty() && reserved() == 0);
  EXPECT_HAS(takeWarnings(), "an allocator hook has failed");
}

TEST(a_free_that_waits_is_not_made_inside_the_hook) {
  installWithHook();
  Block survivor = MemPool({0, 1}).allocate(size);  // To free it releases its segment at once.
  allocator().attachAllocatorTraceTracker([&](auto&) { onAnotherThread([&] { survivor.clear(); }); });
  ProcessGroup group;
  EXPECT(gathersWithoutCopy(group, allocate(size)));
  allocator().emptyCache();
  EXPECT(reserved() == 0);
}

TEST(a_non_blocking_launch_is_seen_through_while_another_thread_polls) {
  installWithHook();
  ProcessGroup group;
  group.comm.nonblocking = true;
  std::atomic<bool> done{false};
  Block block = allocate(size);
  std::thread watchdog([&] {
    while (!done) group.state();
  });
  for (int i = 0; i < 50; i++) EXPECT(gathersWithoutCopy(group, block));
  done = true;
  watchdog.join();
}

TEST(a_non_blocking_launch_that_never_ends_fails_and_can_be_aborted) {
  setenv("TORCH_NCCL_NONBLOCKING_TIMEOUT", "1", 1);
  installWithHook();
  ProcessGroup group;
  group.comm.nonblocking = true;
  group.comm.pollsPerLaunch = std::numeric_limits<int>::max();
  Block block = allocate(size);
  EXPECT(!group.allGather(block.get(), block.get(), 8));
  EXPECT_HAS(takeWarnings(), "TORCH_NCCL_NONBLOCKING_TIMEOUT");
  group.abort();
  EXPECT(group.comm.gone && machine().registered.empty());
}

TEST(an_abort_leaves_a_communicator_alive_until_its_graphs_have_gone) {
  installWithHook("timeout_ms:1000");
  for (bool graphLives : {false, true}) {
    auto& group = *new ProcessGroup;
    Pool pool{1 + graphLives, 0};
    Stream stream = beginCapture(pool);
    EXPECT(gathersWithoutCopy(group, allocate(size, stream), stream));
    endCapture(pool, stream);
    if (!graphLives) allocator().releasePool(0, pool);
    group.abort();
    EXPECT(group.comm.revoked && group.comm.gone == !graphLives && machine().registered.empty());
  }
}

TEST(windows_end_before_their_segments_go) {
  install();
  ProcessGroup group;
  {
    MemPool pool({0, 1});
    group.registerPool(pool.id, true);
    Block block = pool.allocate(size);
    EXPECT(group.comm.windows == std::set{block.get()});
  }
  EXPECT(group.comm.windows.empty() && reserved() == 0);
}

// PyTorch's nccl2 back end attaches a tracker and registers every segment, with no variable set.
TEST(a_group_that_registers_the_default_pool_unasked_gets_only_registered_buffers) {
  install();
  Block block = allocate(size);
  ProcessGroup group;
  group.registerPool({0, 0});
  EXPECT(gathersWithoutCopy(group, block) && gathersWithoutCopy(group, allocate(64 * MiB)));
  EXPECT(group.allGather(block.get(), outside(size), 8) && group.comm.launches.back().receiveRegistered);
}
