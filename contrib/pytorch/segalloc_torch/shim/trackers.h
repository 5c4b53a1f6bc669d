// PyTorch's trace trackers, through which its process groups register segments. They are told of SEGMENT_ALLOC and SEGMENT_FREE.
#pragma once

#include "library.h"
#include "listeners.h"
#include "nccl/launches.h"
#include "snapshot.h"

namespace segalloc_torch {

class Trackers {
 public:
  using Tracker = c10::cuda::CUDACachingAllocator::AllocatorTraceTracker;

  Trackers(Library& library, nccl::Launches& launches) : library_(library), launches_(launches) {}

  void attach(Tracker tracker) {
    Library::refuseIfForked();
    launches_.expectRegistrations();
    if (!trackers_.add(std::move(tracker))) return;
    library_.onEach([this](segalloc_allocator allocator) { return library_->subscribe(allocator, tell, this); });
  }

  // Whether this thread is telling the trackers of an event.
  static bool inCallback() { return inCallback_; }

  // Returns what a tracker has thrown at this thread's latest SEGMENT_ALLOC, and forgets it.
  static std::exception_ptr takeFailure() { return std::exchange(failure_, nullptr); }

 private:
  // A process group's tracker throws for a group that has been destroyed, and for a segment that it has missed.
  // It then skips the other groups. Only their windows depend on it: see nccl/communicator.h.
  static void tell(void* argument, const segalloc_event* event) noexcept {
    auto& self = *static_cast<Trackers*>(argument);
    std::exception_ptr failure;
    inCallback_ = true;
    for (auto& tracker : self.trackers_.now()) {
      if (auto thrown = attempt([&] { (*tracker)(convert(*event)); })) failure = thrown;
    }
    if (event->action == SEGALLOC_SEGMENT_ALLOC) {
      failure_ = failure;
    } else {
      attempt([&] { self.launches_.deregisterWindowsAt(reinterpret_cast<void*>(event->address)); });
    }
    inCallback_ = false;
  }

  static std::exception_ptr attempt(const std::function<void()>& call) noexcept {
    try {
      call();
      return nullptr;
    } catch (const c10::Error& e) {
      warnOnce(e.what_without_backtrace());
      return std::current_exception();
    } catch (const std::exception& e) {
      warnOnce(e.what());
      return std::current_exception();
    }
  }

  static void warnOnce(const char* failure) { TORCH_WARN_ONCE("an allocator hook has failed: ", failure); }

  static inline thread_local std::exception_ptr failure_;
  static inline thread_local bool inCallback_ = false;

  Library& library_;
  nccl::Launches& launches_;
  Listeners<Tracker> trackers_;
};

}  // namespace segalloc_torch
