// PyTorch's trace trackers, through which its process groups register segments. They are told of SEGMENT_ALLOC and SEGMENT_FREE.
#pragma once

#include "library.h"
#include "listeners.h"
#include "snapshot.h"

namespace segalloc_torch {

class Trackers {
 public:
  using Tracker = c10::cuda::CUDACachingAllocator::AllocatorTraceTracker;

  explicit Trackers(Library& library) : library_(library) {}

  void attach(Tracker tracker) {
    Library::refuseIfForked();
    if (!trackers_.add(std::move(tracker))) return;
    library_.onEach([this](segalloc_allocator allocator) { return library_->subscribe(allocator, tell, this); });
  }

  // Whether this thread is telling the trackers of an event.
  static bool telling() { return telling_; }

 private:
  // A process group's tracker throws for a group that has been destroyed, and for a segment that it has missed. The
  // segment is registered and deregistered all the same (nccl/communicator.h), so the allocation goes on.
  static void tell(void* argument, const segalloc_event* event) noexcept {
    telling_ = true;
    for (auto& tracker : static_cast<Trackers*>(argument)->trackers_.now()) {
      try {
        (*tracker)(convert(*event));
      } catch (const c10::Error& e) {
        warnOnce(e.what_without_backtrace());
      } catch (const std::exception& e) {
        warnOnce(e.what());
      }
    }
    telling_ = false;
  }

  static void warnOnce(const char* failure) { TORCH_WARN_ONCE("segalloc goes on after an allocator hook has failed: ", failure); }

  static inline thread_local bool telling_ = false;

  Library& library_;
  Listeners<Tracker> trackers_;
};

}  // namespace segalloc_torch
