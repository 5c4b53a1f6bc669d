// The driver's two allocators, with the methods of the class in pytorch.h.
#pragma once

#include <algorithm>

#include "gpu.h"

// cuMemAllocAsync, from a pool that keeps all its memory.
class DriverPool {
 public:
  struct Block {
    CUdeviceptr ptr = 0;
    cudaStream_t stream = nullptr;
  };

  DriverPool() {
    CUdevice device = 0;
    check(cuCtxGetDevice(&device));
    check(cuDeviceGetDefaultMemPool(&pool_, device));
    set(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, UINT64_MAX);
    check(cuEventCreate(&used_, CU_EVENT_DISABLE_TIMING));
  }

  Block allocate(size_t size, cudaStream_t stream) {
    Block block{0, stream};
    if (size > 0) check(cuMemAllocAsync(&block.ptr, size, stream));
    return block;
  }

  void free(Block block) {
    if (block.ptr != 0) check(cuMemFreeAsync(block.ptr, block.stream));
  }

  // The pool has no recordStream: the block's stream waits for the user instead.
  void free_after(Block block, cudaStream_t user) {
    check(cuEventRecord(used_, user));
    check(cuStreamWaitEvent(block.stream, used_, 0));
    free(block);
  }

  void empty_cache() {
    check(cudaDeviceSynchronize());
    check(cuMemPoolTrimTo(pool_, 0));
  }

  void reset_peaks() { set(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0); }
  void reset_sums() {}
  int64_t peak_reserved() { return std::max(get(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH), growth()); }
  int64_t growth() { return get(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT); }
  std::string statistics() { return ""; }

 private:
  void set(CUmemPool_attribute attribute, cuuint64_t value) { check(cuMemPoolSetAttribute(pool_, attribute, &value)); }

  int64_t get(CUmemPool_attribute attribute) {
    cuuint64_t value = 0;
    check(cuMemPoolGetAttribute(pool_, attribute, &value));
    return static_cast<int64_t>(value);
  }

  CUmemoryPool pool_ = nullptr;
  CUevent used_ = nullptr;
};

// cuMemAlloc, with no cache.
class DriverRaw {
 public:
  using Block = CUdeviceptr;

  Block allocate(size_t size, cudaStream_t) {
    Block block = 0;
    if (size > 0) check(cuMemAlloc(&block, size));
    return block;
  }

  void free(Block block) {
    if (block != 0) check(cuMemFree(block));
  }

  void free_after(Block block, cudaStream_t) { free(block); }  // cuMemFree waits for every stream
  void empty_cache() {}
  void reset_peaks() {}
  void reset_sums() {}
  int64_t peak_reserved() { return 0; }
  int64_t growth() { return 0; }
  std::string statistics() { return ""; }
};
