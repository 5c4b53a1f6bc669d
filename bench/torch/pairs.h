// Times pairs of an allocation and its free, as bench/speed/ours.go does.
#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <ostream>
#include <thread>

#include "gpu.h"

struct Pairs {
  size_t threads = 0;
  size_t streams = 0;  // a lone thread goes round them all; of several, each keeps to one
  size_t size = 0;
  bool cross = false;  // one more stream uses each block
  bool two = false;    // two blocks at a time, on the first stream: see run_twos
};

template <class Allocator>
void run_pairs(Allocator& allocator, size_t size, const std::vector<cudaStream_t>& streams, cudaStream_t user, int64_t n) {
  size_t next = 0;
  for (int64_t i = 0; i < n; i++) {
    const auto block = allocator.allocate(size, streams[next]);
    if (user != nullptr) {
      allocator.free_after(block, user);
    } else {
      allocator.free(block);
    }
    if (++next == streams.size()) next = 0;
  }
}

// Allocates a block and one of twice its size, and frees them in that order, n times.
template <class Allocator>
void run_twos(Allocator& allocator, size_t size, cudaStream_t stream, int64_t n) {
  for (int64_t i = 0; i < n; i++) {
    const auto first = allocator.allocate(size, stream);
    const auto second = allocator.allocate(2 * size, stream);
    allocator.free(first);
    allocator.free(second);
  }
}

// Has each thread make n pairs, or n twos. The time is from the first start to the last end.
template <class Allocator>
void time_pairs(Allocator& allocator, const Pairs& job, int64_t n, std::ostream& out) {
  if (job.threads == 0 || job.streams == 0) throw std::runtime_error("pairs need a thread and a stream");
  const std::vector<cudaStream_t> all = default_and_streams(job.streams + 1);
  const cudaStream_t user = job.cross ? all.back() : nullptr;
  std::atomic<size_t> ready{0};
  const auto work = [&](size_t thread) {
    std::vector<cudaStream_t> own(all.begin() + 1, all.end() - 1);
    if (job.threads > 1) own = {all[1 + thread % job.streams]};
    const auto run = [&](int64_t times) {
      if (job.two) {
        run_twos(allocator, job.size, own[0], times);
      } else {
        run_pairs(allocator, job.size, own, user, times);
      }
    };
    try {
      enter_context();
      run(own.size());
    } catch (...) {
      ready++;
      throw;
    }
    for (ready++; ready < job.threads;) std::this_thread::yield();
    const int64_t start = now_ns();
    run(n);
    return std::pair{start, now_ns()};
  };
  std::vector<std::future<std::pair<int64_t, int64_t>>> threads;
  for (size_t i = 0; i < job.threads; i++) threads.push_back(std::async(std::launch::async, work, i));
  int64_t first = INT64_MAX, last = INT64_MIN;
  for (auto& thread : threads) {
    const auto [start, end] = thread.get();
    first = std::min(first, start);
    last = std::max(last, end);
  }
  out << "\"ops\":" << n * job.threads * (job.two ? 2 : 1) << ",\"ns\":" << last - first;
}

// Times one allocation from an empty cache.
template <class Allocator>
void time_first_block(Allocator& allocator, size_t size, std::ostream& out) {
  allocator.empty_cache();
  const int64_t start = now_ns();
  const auto block = allocator.allocate(size, nullptr);
  const int64_t elapsed = now_ns() - start;
  allocator.free(block);
  out << "\"ops\":1,\"ns\":" << elapsed;
}
