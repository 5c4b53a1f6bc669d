// It is part of the fake libtorch_cuda, whose calls to NCCL the shim redirects.
#include "nccl.h"

namespace fake {

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

std::mutex groupsMutex;
std::vector<ProcessGroup*> groups;

bool takesAll() { return std::getenv("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"); }

}  // namespace

ProcessGroup::ProcessGroup(const std::function<void()>& duringSeeding) {
  if (takesAll()) {
    attachHook();
    auto snapshot = caching::get()->snapshot();
    duringSeeding();
    for (auto& segment : snapshot.segments) add(segment.address, segment.total_size, false);
  }
  std::lock_guard lock(groupsMutex);
  groups.push_back(this);
}

bool ProcessGroup::allGather(void* send, void* receive, size_t size, Stream stream) {
  return ncclAllGather(send, receive, size, 0, &comm, stream) == 0;
}

bool ProcessGroup::together(const std::function<void()>& operations) {
  ncclGroupStart();
  operations();
  return ncclGroupEnd() == 0;
}

void ProcessGroup::registerPool(c10::MempoolId_t pool, bool asWindows) {
  pools_[pool] = asWindows;
  attachHook();
  for (auto& segment : caching::get()->snapshot(pool).segments) add(segment.address, segment.total_size, asWindows);
}

void ProcessGroup::deregisterPool(c10::MempoolId_t pool) {
  bool asWindows = pools_.extract(pool).mapped();
  for (auto& segment : caching::get()->snapshot(pool).segments) remove(segment.address, asWindows);
}

int ProcessGroup::state() {
  int state = 0;
  return ncclCommGetAsyncError(&comm, &state), state;
}

// The group stays among those that the hook knows, as PyTorch's does.
void ProcessGroup::destroy() {
  TORCH_CHECK(ncclCommFinalize(&comm) == 0 && ncclCommDestroy(&comm) == 0, "NCCL error");
  destroyed_ = true;
}

void ProcessGroup::abort() {
  {
    std::lock_guard lock(groupsMutex);
    std::erase(groups, this);
  }
  together([&] {
    for (auto [address, handle] : handles_) ncclCommDeregister(&comm, handle);
    TORCH_CHECK(ncclCommAbort(&comm) == 0, "NCCL error");
  });
}

void ProcessGroup::attachHook() {
  static std::once_flag once;
  std::call_once(once, [] { caching::get()->attachAllocatorTraceTracker(hook); });
}

void ProcessGroup::hook(const caching::TraceEntry& event) {
  std::lock_guard lock(groupsMutex);
  for (auto* group : groups) {
    auto pool = group->pools_.find(event.mempool_);
    if (event.device_ != group->comm.gpu || (!takesAll() && pool == group->pools_.end())) continue;
    TORCH_CHECK(!group->destroyed_, "NCCL communicator was aborted");
    bool window = pool != group->pools_.end() && pool->second;
    if (event.action_ == caching::TraceEntry::SEGMENT_ALLOC) group->add(event.addr_, event.size_, window);
    if (event.action_ == caching::TraceEntry::SEGMENT_FREE) group->remove(event.addr_, window);
  }
}

void ProcessGroup::add(size_t address, size_t size, bool window) {
  if (handles_.contains(address)) return;
  void *start = reinterpret_cast<void*>(address), *handle = nullptr;
  int result = window ? ncclCommWindowRegister(&comm, start, size, &handle, 1) : ncclCommRegister(&comm, start, size, &handle);
  TORCH_CHECK(result == 0, "Failed to register segment");
  handles_[address] = handle;
}

void ProcessGroup::remove(size_t address, bool window) {
  auto known = handles_.extract(address);
  TORCH_CHECK(known, "Segment is not registered");
  int result = window ? ncclCommWindowDeregister(&comm, known.mapped()) : ncclCommDeregister(&comm, known.mapped());
  TORCH_CHECK(result == 0, "Failed to deregister segment");
}

}  // namespace fake
