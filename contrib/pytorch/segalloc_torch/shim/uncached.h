// torch.cuda.caching_allocator_enable(False) and PYTORCH_NO_CUDA_MEMORY_CACHING, which give each
// tensor a cudaMalloc of its own. Tools such as compute-sanitizer then see where each one ends.
#pragma once

#include <c10/cuda/CUDAException.h>

#include <mutex>
#include <set>

#include "flag.h"
#include "library.h"

namespace segalloc_torch {

class Uncached {
 public:
  // A script may set the variable at any time before its first use of a device.
  explicit Uncached(Library& library) {
    library.onEach([this](segalloc_allocator) {
      if (isForced()) enabled_.set(true);
      return SEGALLOC_OK;
    });
  }

  void enable(bool on) { enabled_.set(on || isForced()); }

  bool enabled() const { return enabled_.isSet() || isForced(); }

  void* allocateBlock(size_t size) {
    void* block = nullptr;
    auto status = cudaMalloc(&block, size);
    if (status == cudaErrorMemoryAllocation) {
      C10_CUDA_CLEAR_ERROR();
      C10_THROW_ERROR(OutOfMemoryError, c10::str("CUDA out of memory. Tried to allocate ", size, " bytes without the cache."));
    }
    C10_CUDA_CHECK(status);
    std::lock_guard lock(mutex_);
    blocks_.insert(block);
    hasBlocks_.set(true);
    return block;
  }

  bool has(void* block) {
    if (!hasBlocks_.isSet()) return false;
    std::lock_guard lock(mutex_);
    return blocks_.contains(block);
  }

  // Frees a block if it is from take, and reports whether it is.
  bool freeBlock(void* block) {
    if (!hasBlocks_.isSet()) return false;
    {
      std::lock_guard lock(mutex_);
      if (!blocks_.erase(block)) return false;
      hasBlocks_.set(!blocks_.empty());
    }
    C10_CUDA_CHECK_WARN(cudaFree(block));
    return true;
  }

 private:
  static bool isForced() {
    static const bool forced = isOn("PYTORCH_NO_CUDA_MEMORY_CACHING");
    return forced;
  }

  Flag enabled_{Flag::uncachedOn};
  Flag hasBlocks_{Flag::uncachedBlocks};

  std::mutex mutex_;
  std::set<void*> blocks_;
};

}  // namespace segalloc_torch
