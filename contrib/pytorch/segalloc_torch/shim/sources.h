// The segments of MemPools that have an allocator of their own, such as ncclMemAlloc.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <map>
#include <memory>
#include <mutex>

namespace segalloc_torch {

class Sources {
 public:
  struct Source {
    c10::DeviceIndex device;
    std::shared_ptr<c10::cuda::CUDACachingAllocator::CUDAAllocator> allocator;
  };

  // The library calls this and unmap, so no exception may leave them. The argument is a Source.
  static void* map(void* argument, size_t size) noexcept try {
    auto& source = *static_cast<Source*>(argument);
    c10::cuda::CUDAGuard guard(source.device);
    c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    void* start = source.allocator->raw_alloc(size);
    Segment segment{source, std::nullopt};
    cudaIpcMemHandle_t handle;
    if (start && cudaIpcGetMemHandle(&handle, start) == cudaSuccess) segment.handle = handle;
    C10_CUDA_CLEAR_ERROR();  // A cudaMalloc that has failed leaves one too.
    std::lock_guard lock(all().mutex_);
    if (start) all().segments_.emplace(start, segment);
    return start;
  } catch (const std::exception& e) {
    TORCH_WARN("a MemPool's allocator has failed: ", e.what());
    return nullptr;
  }

  static void unmap(void* start) noexcept try {
    std::unique_lock lock(all().mutex_);
    Source source = all().segments_.extract(start).mapped().source;
    lock.unlock();
    c10::cuda::CUDAGuard guard(source.device);
    c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    source.allocator->raw_delete(start);
  } catch (const std::exception& e) {
    TORCH_WARN("a MemPool's allocator has failed to free: ", e.what());
  }

  static bool has(void* start) {
    std::lock_guard lock(all().mutex_);
    return all().segments_.contains(start);
  }

  // Returns the handle of a segment that a source has got from cudaMalloc. NCCL's peers cannot map such memory.
  static std::optional<cudaIpcMemHandle_t> legacyHandleOf(void* start) {
    std::lock_guard lock(all().mutex_);
    auto found = all().segments_.find(start);
    return found == all().segments_.end() ? std::nullopt : found->second.handle;
  }

 private:
  struct Segment {
    Source source;  // A segment may outlast its pool.
    std::optional<cudaIpcMemHandle_t> handle;
  };

  // It is never destroyed, since pools die until the process has gone.
  static Sources& all() {
    static auto* one = new Sources;
    return *one;
  }

  std::mutex mutex_;
  std::map<void*, Segment> segments_;
};

}  // namespace segalloc_torch
