// Blocks that another GPU's streams have used. An allocator knows only its own GPU's,
// so such a block is kept here after its free, until an event on each of them has passed.
//
// An external stream may be destroyed at any time, so it gets its event only during a call that names it.
// Until then, only a wait for its whole GPU can tell that it has finished.
#pragma once

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "flag.h"
#include "library.h"
#include "streams.h"

namespace segalloc_torch {

class Holds {
 public:
  explicit Holds(Library& library) : library_(library) {}

  void add(void* block, c10::cuda::CUDAStream stream) {
    notice(stream.stream());
    Use added{stream, isExternal(stream) ? serialOf(stream.stream()) : std::nullopt};
    std::lock_guard lock(mutex_);
    auto& uses = live_[block];
    auto same = [&](const Use& use) { return use.stream == stream && use.serial == added.serial && !use.event; };
    if (std::none_of(uses.begin(), uses.end(), same)) uses.push_back(added);
    hasBlocks_.set(true);
  }

  // A call has named a stream, so the freed blocks that wait for it can have their events.
  void notice(cudaStream_t stream) {
    if (!hasBlocks_.isSet()) return;
    std::lock_guard lock(mutex_);
    for (auto& held : freed_) markOn(stream, held.uses);
  }

  // Takes over the free of a block if it is held, and reports whether it is.
  bool deferFree(void* block) {
    if (!hasBlocks_.isSet()) return false;
    std::lock_guard lock(mutex_);
    auto held = live_.extract(block);
    if (held.empty()) return false;
    freed_.push_back({++frees_, block, std::move(held.mapped())});
    try {
      for (auto& use : freed_.back().uses) markUnlessExternal(use);
    } catch (const c10::Error&) {  // the caller is a destructor; poll tries again, and raises
    }
    return true;
  }

  // Frees the blocks whose events have passed, and reports whether there were any.
  bool poll() {
    if (!hasBlocks_.isSet()) return false;
    std::lock_guard lock(mutex_);
    size_t before = freed_.size();
    for (auto held = freed_.begin(); held != freed_.end();) {
      while (!held->uses.empty() && retire(held->uses.back())) held->uses.pop_back();
      if (!held->uses.empty()) {
        ++held;
        continue;
      }
      library_.warn(library_->free_later(held->block));
      held = freed_.erase(held);
    }
    hasBlocks_.set(!live_.empty() || !freed_.empty());
    return freed_.size() < before;
  }

  // As poll, but up to the timeout it waits for the blocks that have been freed so far, as PyTorch's allocator does in empty_cache
  // and before failing. It has no lock meanwhile: the work may wait for a thread that is about to allocate.
  bool drain() {
    uint64_t last = frees_;
    auto deadline = std::chrono::steady_clock::now() + library_.timeout();
    awaitExternal(last);
    bool freed = poll();
    while (awaits(last)) {
      if (std::chrono::steady_clock::now() > deadline) {
        TORCH_WARN("segalloc has stopped waiting for a stream of another GPU, which keeps freed memory in use");
        break;
      }
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      freed = poll() || freed;
    }
    return freed;
  }

  // The stream is about to be destroyed, so its events are recorded now.
  void forget(cudaStream_t stream) {
    std::lock_guard lock(mutex_);
    for (auto& held : live_) TORCH_CHECK(markOn(stream, held.second), "the stream is being captured");
    for (auto& held : freed_) TORCH_CHECK(markOn(stream, held.uses), "the stream is being captured");
  }

 private:
  struct Use {
    c10::cuda::CUDAStream stream;
    std::optional<unsigned long long> serial;  // of an external stream, whose handle may pass to another
    cudaEvent_t event = nullptr;               // behind the stream's work on the block
  };

  struct Freed {
    uint64_t number;
    void* block;
    std::vector<Use> uses;
  };

  bool awaits(uint64_t last) {
    std::lock_guard lock(mutex_);
    auto due = [&](const Freed& held) { return held.number <= last && !held.uses.empty() && held.uses.back().event; };
    return std::any_of(freed_.begin(), freed_.end(), due);
  }

  // Ends the uses on external streams of the blocks freed up to a number, by waiting for those streams' GPUs.
  void awaitExternal(uint64_t last) {
    auto unreachable = [](const Use& use) { return isExternal(use.stream) && !use.event; };
    std::set<c10::DeviceIndex> devices;
    {
      std::lock_guard lock(mutex_);
      for (auto& held : freed_) {
        for (auto& use : held.uses) {
          if (unreachable(use)) devices.insert(use.stream.device_index());
        }
      }
    }
    for (auto device : devices) {
      if (!library_.synchronize(device)) continue;
      std::lock_guard lock(mutex_);
      for (auto& held : freed_) {
        if (held.number > last) continue;
        std::erase_if(held.uses, [&](const Use& use) { return unreachable(use) && use.stream.device_index() == device; });
      }
    }
  }

  // Gives their events to the uses on a stream that a call has named, and reports false if it is being captured.
  static bool markOn(cudaStream_t stream, std::vector<Use>& uses) {
    for (auto& use : uses) {
      if (use.event || use.stream.stream() != stream) continue;
      if (captureOf(stream)) return false;
      if (!isExternal(use.stream) || use.serial == serialOf(stream)) mark(use);
    }
    return true;
  }

  static bool markUnlessExternal(Use& use) { return use.event || (!isExternal(use.stream) && mark(use)); }

  // Gives the use its event, unless a capture would swallow it, and reports whether it has one.
  static bool mark(Use& use) {
    c10::cuda::CUDAGuard guard(use.stream.device_index());  // every GPU's default stream has the handle 0
    c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    if (captureOf(use.stream.stream())) return false;
    cudaEvent_t event = nullptr;
    C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    auto status = cudaEventRecord(event, use.stream.stream());
    if (status != cudaSuccess) C10_CUDA_IGNORE_ERROR(cudaEventDestroy(event));
    C10_CUDA_CHECK(status);
    use.event = event;
    return true;
  }

  // Destroys the use's event if it has passed, and reports whether it has.
  static bool retire(Use& use) {
    if (!markUnlessExternal(use)) return false;
    c10::cuda::CUDAGuard guard(use.stream.device_index());
    c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);  // or a query breaks any capture
    auto status = cudaEventQuery(use.event);
    if (status == cudaErrorNotReady) {
      C10_CUDA_CLEAR_ERROR();
      return false;
    }
    C10_CUDA_CHECK(status);
    C10_CUDA_CHECK_WARN(cudaEventDestroy(use.event));
    return true;
  }

  Library& library_;
  Flag hasBlocks_{Flag::heldBlocks};
  std::atomic<uint64_t> frees_{0};

  std::mutex mutex_;
  std::map<void*, std::vector<Use>> live_;
  std::vector<Freed> freed_;
};

}  // namespace segalloc_torch
