// torch.cuda.caching_allocator_enable(False) and PYTORCH_NO_CUDA_MEMORY_CACHING, which give each
// tensor a cudaMalloc of its own. Tools such as compute-sanitizer then see where each one ends.
#pragma once

#include <c10/cuda/CUDAException.h>

#include <atomic>
#include <mutex>
#include <set>

#include "settings.h"

namespace segalloc_torch {

class Uncached {
 public:
  void enable(bool on) { enabled_ = on; }

  bool enabled() const {
    static const bool forced = isOn("PYTORCH_NO_CUDA_MEMORY_CACHING");
    return forced || enabled_;
  }

  void* take(size_t size) {
    void* block = nullptr;
    auto status = cudaMalloc(&block, size);
    if (status == cudaErrorMemoryAllocation) {
      C10_CUDA_CLEAR_ERROR();
      C10_THROW_ERROR(OutOfMemoryError, c10::str("CUDA out of memory. Tried to allocate ", size, " bytes without the cache."));
    }
    C10_CUDA_CHECK(status);
    std::lock_guard lock(mutex_);
    blocks_.insert(block);
    any_ = true;
    return block;
  }

  bool has(void* block) {
    if (!any_) return false;
    std::lock_guard lock(mutex_);
    return blocks_.contains(block);
  }

  // Frees a block if it is from take, and reports whether it is.
  bool give(void* block) {
    if (!any_) return false;
    {
      std::lock_guard lock(mutex_);
      if (!blocks_.erase(block)) return false;
      any_ = !blocks_.empty();
    }
    C10_CUDA_CHECK_WARN(cudaFree(block));
    return true;
  }

 private:
  std::atomic<bool> enabled_{false};
  std::atomic<bool> any_{false};  // block

  std::mutex mutex_;
  std::set<void*> blocks_;
};

}  // namespace segalloc_torch
