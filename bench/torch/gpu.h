// What every allocator and every timing needs: the context, streams and the clock.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

inline void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

inline void check(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("the driver returned error " + std::to_string(result));
}

// Makes the first GPU's primary context current on this thread.
inline void enter_context() {
  check(cudaSetDevice(0));
  check(cudaFree(nullptr));
}

// Returns the default stream, and then count others. They are the same ones at every call.
inline std::vector<cudaStream_t> default_and_streams(size_t count) {
  static std::vector<cudaStream_t> made{nullptr};
  while (made.size() <= count) {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    made.push_back(stream);
  }
  return {made.begin(), made.begin() + count + 1};
}

inline int64_t now_ns() {
  return std::chrono::duration_cast<std::chrono::nanoseconds>(std::chrono::steady_clock::now().time_since_epoch()).count();
}
