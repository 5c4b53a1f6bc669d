// The scopes from beginAllocateToPool to endAllocateToPool, which send allocations to a private pool.
// One is either a graph's capture, of which the allocator must be told, or a plain filter, as of use_mem_pool.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <thread>

#include "flag.h"
#include "pools.h"
#include "streams.h"

namespace segalloc_torch {

class Scopes {
 public:
  Scopes(Library& library, Pools& pools) : library_(library), pools_(pools) {}

  // A scope counts as a capture if its filter does not take the current stream: PyTorch calls this just before it begins to capture that.
  void begin(PoolKey key, cudaStream_t current, StreamFilter filter) {
    auto allocator = library_.open(key.first);
    std::lock_guard lock(mutex_);
    endStopped();
    auto open = find(key);
    TORCH_CHECK(open == scopes_.end() || (open->capture && open->capture->interrupted),
                "beginAllocateToPool: already recording to mempool_id: another capture or scope is using this pool");
    pools_.use(key);
    if (open != scopes_.end()) {
      open->capture->interrupted = false;
      open->filter = std::move(filter);
      return;
    }
    try {
      Scope scope{key, pools_.open(key), nullptr, std::nullopt};
      if (filter(current)) {
        scope.filter = std::move(filter);
      } else {
        scope.capture = Capture{{}, current, std::this_thread::get_id()};
        library_.check(library_->capture_begin_in(allocator, current, scope.pool, &scope.capture->graph));
        pools_.addGraph(key, scope.capture->graph);
      }
      scopes_.insert(scopes_.begin(), std::move(scope));
      hasScopes_.set(true);
    } catch (...) {
      pools_.release(key);
      throw;
    }
  }

  // PyTorch also calls this in mid-capture, before and after a conditional node, and then begins again with another filter.
  void end(PoolKey key) {
    std::lock_guard lock(mutex_);
    pools_.setFailed(key, false);  // A release will follow.
    auto scope = find(key);
    if (scope == scopes_.end()) return;
    if (scope->capture && !scope->capture->stopped && isRunning(*scope->capture)) {
      scope->capture->interrupted = true;
      scope->filter = nullptr;
    } else if (!finish(scope)) {
      library_.warn(SEGALLOC_BUSY);  // The caller may be a destructor.
    }
  }

  // Returns the pool for a stream that is about to be used. The newest scope that takes the stream decides.
  // PyTorch does not say when a stream joins a capture, so this is where the allocator learns of that.
  segalloc_pool notice(c10::DeviceIndex device, cudaStream_t stream) {
    if (!hasScopes_.isSet()) return {};
    std::lock_guard lock(mutex_);
    endStopped();
    auto id = captureOf(stream);
    std::optional<segalloc_pool> chosen;
    for (auto& scope : scopes_) {
      if (scope.capture && id && isInCapture(scope, stream, *id)) {
        TORCH_CHECK(scope.key.first == device, "a CUDA graph that is captured on GPU ", int{scope.key.first},
                    " cannot keep memory of GPU ", int{device});
        library_.check(library_->capture_include(library_.open(device), scope.capture->graph, stream));
        return chosen.value_or(scope.pool);
      }
      if (!scope.capture && !chosen && scope.key.first == device && scope.filter(stream)) chosen = scope.pool;
    }
    return chosen.value_or(segalloc_pool{});
  }

  // Ends the captures that have failed.
  void noticeFailures() {
    std::lock_guard lock(mutex_);
    endStopped();
  }

 private:
  struct Capture {
    segalloc_graph graph;
    cudaStream_t origin;
    std::thread::id thread;
    bool seen = false;         // running, by any thread
    bool stopped = false;      // on the GPU, and the allocator is yet to accept that
    bool interrupted = false;  // by a conditional node
  };

  struct Scope {
    PoolKey key;
    segalloc_pool pool;
    StreamFilter filter;  // A capture has one only after a conditional node, whose body is a capture with an id of its own.
    std::optional<Capture> capture;
  };

  static bool isInCapture(const Scope& scope, cudaStream_t stream, unsigned long long id) {
    return captureOf(scope.capture->origin) == id || (scope.filter && scope.filter(stream));
  }

  // For calls that a destructor may make. A stream that cannot be asked has crashed.
  static bool isRunning(const Capture& capture) {
    try {
      return captureOf(capture.origin).has_value();
    } catch (const c10::Error&) {
      return false;
    }
  }

  std::vector<Scope>::iterator find(PoolKey key) { return std::ranges::find(scopes_, key, &Scope::key); }

  // Ends a scope, and moves the iterator to the next. A capture waits, up to the allocator's timeout, for another thread
  // that is freeing what the graph may have to keep. If that runs out, it reports false and the capture stays.
  bool finish(std::vector<Scope>::iterator& scope) {
    auto status = SEGALLOC_OK;
    if (scope->capture) {
      scope->capture->stopped = true;
      status = library_->capture_end(library_.open(scope->key.first), scope->capture->graph);
    }
    if (status == SEGALLOC_BUSY) return false;
    scope = scopes_.erase(scope);
    hasScopes_.set(!scopes_.empty());
    library_.warn(status);
    return true;
  }

  // PyTorch 2.11 and older do not announce the end of a capture that has failed. The thread that began one
  // allocates nothing just before its start or just after its end, so it knows. To any other thread, a
  // capture that it finds stopped may be about to start, or be a good one whose end is about to be announced.
  //
  // It throws if one cannot be ended: a block for its stream would be memory that the graph writes to.
  void endStopped() {
    for (auto scope = scopes_.begin(); scope != scopes_.end();) {
      if (!scope->capture || !(scope->capture->stopped || findsStopped(*scope))) {
        ++scope;
      } else if (!finish(scope)) {
        library_.check(SEGALLOC_BUSY);
      }
    }
  }

  bool findsStopped(Scope& scope) {
    Capture& capture = *scope.capture;
    bool running = isRunning(capture);
    bool ours = capture.thread == std::this_thread::get_id();
    capture.seen = capture.seen || running;
    if (running || !(ours || capture.seen)) return false;
    pools_.setFailed(scope.key, ours);
    return true;
  }

  Library& library_;
  Pools& pools_;
  Flag hasScopes_{Flag::openScopes};

  std::mutex mutex_;           // It is taken before that of the pools.
  std::vector<Scope> scopes_;  // The newest is first.
};

}  // namespace segalloc_torch
