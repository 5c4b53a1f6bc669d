// CUDA tensors that are sent to other processes. PyTorch keeps a block alive for as long as a receiver uses it.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <cstring>
#include <map>

#include "flag.h"
#include "library.h"
#include "sources.h"

namespace segalloc_torch {

class Sharing {
 public:
  explicit Sharing(Library& library) : library_(library) {}

  c10::cuda::CUDACachingAllocator::ShareableHandle share(void* address) {
    auto block = library_.find(address);
    TORCH_CHECK(block, "invalid device pointer: ", address);
    hasSent_.set(true);
    char* segment = library_.segmentAt(block->device, address)->start;
    if (auto legacy = Sources::legacyHandleOf(segment)) {
      return {static_cast<char*>(address) - segment, std::string{version, fromCudaMalloc} + std::string(legacy->reserved, sizeof *legacy)};
    }
    TORCH_CHECK(!Sources::has(segment), "a tensor of a MemPool with its own allocator can be shared only if that calls cudaMalloc");
    segalloc_shared shared;
    library_.check(library_->share(library_.open(block->device), address, &shared));
    ptrdiff_t inBlock = static_cast<char*>(address) - block->start;
    return {static_cast<ptrdiff_t>(shared.offset) + inBlock, std::string{version, fromSegalloc} + shared.text};
  }

  // Maps what a handle stands for on the current device, unless it is mapped.
  std::shared_ptr<void> open(const std::string& handle) {
    Key key{c10::cuda::current_device(), handle};
    library_.open(key.first);
    collect();
    std::lock_guard lock(mutex_);
    Import& import = imports_[key];
    if (auto known = import.users.lock()) return known;
    try {
      if (!import.start) import.start = map(key);
    } catch (...) {
      imports_.erase(key);
      throw;
    }
    std::shared_ptr<void> users(import.start, [this, key](void*) { noteUnused(key); });
    import.users = users;
    import.opens++;
    return users;
  }

  // Has PyTorch free the blocks that it has sent, and that no receiver uses any more. It reports whether there were any.
  bool freeReturned() {
    if (!hasSent_.isSet()) return false;
    bool freed = false;
    auto* callbacks = c10::FreeCudaMemoryCallbacksRegistry();
    for (auto& name : callbacks->Keys()) freed = callbacks->Create(name)->Execute() || freed;
    return freed;
  }

  // Unmaps the imports that have no user. Any stream may still have work on one, so it waits for the
  // device, as cudaIpcCloseMemHandle does. During a capture, or after the timeout, they are left for the next call.
  void collect() {
    for (auto& [key, opens] : unused()) {
      if (!library_.synchronize(key.first)) return;
      std::lock_guard lock(mutex_);
      auto found = imports_.find(key);
      if (found == imports_.end() || found->second.opens != opens || !found->second.users.expired()) continue;
      unmap(key, found->second.start);
      imports_.erase(found);
    }
  }

 private:
  // A handle begins as those of PyTorch's allocator do, so that tensors can come from a process that runs on that.
  static constexpr char version = 1, fromCudaMalloc = 'c', fromSegalloc = 's';

  using Key = std::pair<c10::DeviceIndex, std::string>;

  struct Import {
    void* start = nullptr;
    std::weak_ptr<void> users;
    uint64_t opens = 0;  // It tells whether the import has been used again during a wait.
  };

  void noteUnused(const Key& key) noexcept try {
    if (!Library::forked()) collect();
  } catch (const std::exception& e) {
    TORCH_WARN("segalloc cannot unmap a tensor that came to GPU ", int{key.first}, ": ", e.what());
  }

  std::map<Key, uint64_t> unused() {
    std::lock_guard lock(mutex_);
    std::map<Key, uint64_t> found;
    for (auto& [key, import] : imports_) {
      if (import.users.expired()) found[key] = import.opens;
    }
    return found;
  }

  static bool isLegacy(const std::string& handle) {
    return handle.size() == 2 + sizeof(cudaIpcMemHandle_t) && handle[1] == fromCudaMalloc;
  }

  void* map(const Key& key) {
    auto& [device, handle] = key;
    void* start = nullptr;
    if (isLegacy(handle)) {
      cudaIpcMemHandle_t legacy;
      std::memcpy(&legacy, &handle[2], sizeof legacy);
      C10_CUDA_CHECK(cudaIpcOpenMemHandle(&start, legacy, cudaIpcMemLazyEnablePeerAccess));
      return start;
    }
    TORCH_CHECK(handle.size() > 2 && handle[1] == fromSegalloc,
                "segalloc cannot map this tensor: its sender must run on segalloc, or without expandable_segments");
    library_.check(library_->import(library_.open(device), &handle[2], &start));
    return start;
  }

  void unmap(const Key& key, void* start) {
    if (!isLegacy(key.second)) return library_.warn(library_->unimport(library_.open(key.first), start));
    c10::cuda::CUDAGuard guard(key.first);
    C10_CUDA_CHECK_WARN(cudaIpcCloseMemHandle(start));
  }

  Library& library_;
  Flag hasSent_{Flag::sentBlocks};

  std::mutex mutex_;
  std::map<Key, Import> imports_;
};

}  // namespace segalloc_torch
