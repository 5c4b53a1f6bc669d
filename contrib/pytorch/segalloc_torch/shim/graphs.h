// PyTorch's graph pools, as segalloc's captures and graphs.
#pragma once

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <map>
#include <thread>
#include <utility>

#include "library.h"

namespace segalloc_torch {

class Graphs {
 public:
  using PoolKey = std::pair<c10::DeviceIndex, c10::MempoolId_t>;

  explicit Graphs(Library& library) : library_(library) {}

  static bool capturing(cudaStream_t stream) { return captureOf(stream).has_value(); }

  // PyTorch calls this just before it begins to capture the stream.
  void begin(PoolKey key, cudaStream_t stream) {
    auto allocator = library_.open(key.first);
    std::lock_guard lock(mutex_);
    endStopped();
    TORCH_CHECK(find(key) == captures_.end(), "another capture is using this graph pool");
    auto shared = pools_.find(key);
    segalloc_graph graph{};
    library_.check(
        library_->capture_begin(allocator, stream, shared == pools_.end() ? nullptr : &shared->second.graphs[0], &graph));
    pools_[key].graphs.push_back(graph);
    pools_[key].users++;
    pools_[key].failed = false;
    captures_.push_back({key, graph, stream, std::this_thread::get_id()});
    any_ = true;
  }

  // PyTorch also calls this in mid-capture, before a conditional node. That is refused, and the capture goes on.
  void end(PoolKey key) {
    std::lock_guard lock(mutex_);
    if (auto pool = pools_.find(key); pool != pools_.end()) pool->second.failed = false;  // a release will follow
    if (auto c = find(key); c != captures_.end() && (c->stopped || !stillCapturing(*c))) {
      if (!finish(c)) library_.warn(SEGALLOC_BUSY);  // the caller may be a destructor
    }
  }

  // A graph has been destroyed. Its launches may still be running, so its memory waits for collect.
  void release(PoolKey key) {
    std::lock_guard lock(mutex_);
    if (auto pool = pools_.find(key); pool != pools_.end() && pool->second.users > 0) pool->second.users--;
  }

  // PyTorch does not say when a stream joins a capture, so each that is about to be used is asked.
  void notice(c10::DeviceIndex device, cudaStream_t stream) {
    if (!any_) return;
    std::lock_guard lock(mutex_);
    endStopped();
    auto id = captureOf(stream);
    for (auto& c : captures_) {
      if (!id || captureOf(c.origin) != id) continue;
      TORCH_CHECK(c.key.first == device, "a CUDA graph that is captured on GPU ", int{c.key.first},
                  " cannot keep memory of GPU ", int{device});
      library_.check(library_->capture_include(library_.open(device), c.graph, stream));
    }
  }

  // Gives up the pools that have no graph left, and reports whether there were any. It waits
  // for the device, so it is for where PyTorch's allocator does: in empty_cache, and before failing.
  bool collect() {
    std::lock_guard lock(mutex_);
    endStopped();
    bool collected = false;
    for (auto it = pools_.begin(); it != pools_.end() && captures_.empty();) {
      auto& [key, pool] = *it;
      if (pool.users > 0 && !pool.failed) {
        ++it;
        continue;
      }
      c10::cuda::CUDAGuard guard(key.first);
      C10_CUDA_CHECK(cudaDeviceSynchronize());
      for (; !pool.graphs.empty(); pool.graphs.pop_back()) {
        library_.check(library_->graph_close(library_.open(key.first), pool.graphs.back()));
      }
      it = pools_.erase(it);
      collected = true;
    }
    return collected;
  }

 private:
  struct Pool {
    std::vector<segalloc_graph> graphs;  // all go with the last: PyTorch does not say which one it destroys
    int users = 0;
    bool failed = false;  // its one capture did, and nothing else can name it
  };

  struct Capture {
    PoolKey key;
    segalloc_graph graph;
    cudaStream_t origin;
    std::thread::id thread;
    bool seen = false;     // running, by any thread
    bool stopped = false;  // on the GPU, and the allocator is yet to accept that
  };

  static std::optional<unsigned long long> captureOf(cudaStream_t stream) {
    auto status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    if (stream) C10_CUDA_CHECK(cudaStreamGetCaptureInfo(stream, &status, &id));
    return status == cudaStreamCaptureStatusNone ? std::nullopt : std::optional(id);
  }

  // For calls that a destructor may make. A stream that cannot be asked has been destroyed, or has crashed.
  static bool stillCapturing(const Capture& c) {
    try {
      return capturing(c.origin);
    } catch (const c10::Error&) {
      return false;
    }
  }

  std::vector<Capture>::iterator find(PoolKey key) {
    return std::find_if(captures_.begin(), captures_.end(), [&](const Capture& c) { return c.key == key; });
  }

  // Ends a capture, and moves c to the next. It waits, up to the allocator's timeout, for another thread that
  // is freeing what the graph may have to keep. If that runs out, it reports false and the capture stays.
  bool finish(std::vector<Capture>::iterator& c) {
    c->stopped = true;
    auto status = library_->capture_end(library_.open(c->key.first), c->graph);
    if (status == SEGALLOC_BUSY) return false;
    c = captures_.erase(c);
    any_ = !captures_.empty();
    library_.warn(status);
    return true;
  }

  // PyTorch 2.11 and older do not announce the end of a capture that has failed. The thread that began one
  // allocates nothing just before its start or just after its end, so it knows. To any other thread, a
  // capture that it finds stopped may be about to start, or be a good one whose end is about to be announced.
  //
  // It throws if one cannot be ended: a block for its stream would be memory that the graph writes to.
  void endStopped() {
    for (auto c = captures_.begin(); c != captures_.end();) {
      if (!c->stopped) {
        bool running = stillCapturing(*c), ours = c->thread == std::this_thread::get_id();
        c->seen = c->seen || running;
        if (running || !(ours || c->seen)) {
          ++c;
          continue;
        }
        Pool& pool = pools_[c->key];
        pool.failed = ours && c->key.second.first != 0 && pool.graphs.size() == 1;  // users' handles begin with 0
      }
      if (!finish(c)) library_.check(SEGALLOC_BUSY);
    }
  }

  Library& library_;
  std::atomic<bool> any_{false};  // capture

  std::mutex mutex_;
  std::vector<Capture> captures_;
  std::map<PoolKey, Pool> pools_;
};

}  // namespace segalloc_torch
