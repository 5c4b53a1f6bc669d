// One of PyTorch's NCCL communicators, and the pools that are registered with it.
//
// PyTorch's hook says what is to be registered, and segalloc's hooks make the calls. They hold a lock that launches take too,
// miss no segment that comes or goes while a communicator is seeded, and keep a segment mapped until it has been deregistered.
#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <shared_mutex>

#include "../library.h"
#include "api.h"

namespace segalloc_torch::nccl {

class Communicator {
 public:
  const Comm handle;
  int rank = 0, ranks = 0;
  c10::DeviceIndex device = 0;
  std::atomic<bool> inGraphs{false};  // whether a graph has captured one of its operations

  Communicator(Library& library, Comm comm) : handle(comm), library_(library) {
    int ordinal = 0;
    bool known = real.CommUserRank(comm, &rank) == success && real.CommCount(comm, &ranks) == success &&
                 real.CommCuDevice(comm, &ordinal) == success;
    TORCH_CHECK(known, "the NCCL communicator is not ready, or has failed");
    device = static_cast<c10::DeviceIndex>(ordinal);
  }

  // Whether the default pool is registered. Every buffer that NCCL is given must then be.
  bool takesDefaultPool() const { return takesDefaultPool_; }

  bool attached() const { return attached_; }

  // Whether a pool that PyTorch has deregistered is still registered.
  bool hasUnwantedPools() const { return hasUnwantedPools_; }

  // It comes before any other call that changes what is wanted.
  void wantEveryPool() {
    std::lock_guard lock(mutex_);
    takesEveryPool_ = true;
    if (wanted_.insert(0).second) outdated_ = true;
  }

  // Returns the state that ncclCommGetAsyncError would. segalloc makes that call too, once it has been loaded, and two at once can crash.
  Result state() const {
    int known = success;
    if (attaching_ && library_->nccl_get_async_error(handle, &known) == SEGALLOC_OK) return static_cast<Result>(known);
    Result state = success;
    Result asked = real.CommGetAsyncError(handle, &state);
    return asked == success ? state : asked;
  }

  // PyTorch has registered a segment, which stands for all of its pool.
  void want(void* segment, segalloc_pool pool) {
    std::lock_guard lock(mutex_);
    poolOf_[segment] = pool.id;
    if (wanted_.insert(pool.id).second) outdated_ = true;
  }

  // PyTorch has deregistered a segment: because that is going, or else with all of its pool. The pool is left to
  // the next launch, since this may be the start of an abort, and to deregister before that crashes a peer that is late.
  void forget(void* segment, bool withItsPool) {
    std::lock_guard lock(mutex_);
    auto known = poolOf_.extract(segment);
    if (known && withItsPool && !takesEveryPool_ && wanted_.erase(known.mapped())) outdated_ = true;
  }

  // Registers what is wanted, unless a launch is under way. That may last for as long as a peer likes, and the caller may be an allocation.
  void tryUpdate() {
    if (!outdated_) return;
    if (std::unique_lock alone(launching_, std::try_to_lock); alone) apply();
  }

  // Registers what is wanted, before a launch.
  void update() {
    TORCH_CHECK(!ended_, "the NCCL communicator has been aborted");
    if (!outdated_) return;
    std::unique_lock alone(launching_, library_.timeout());
    TORCH_CHECK(alone, "another thread is still using the communicator");
    apply();
  }

  // Deregisters a pool that an operation is about to use, if PyTorch has deregistered it. It waits for the earlier operations.
  void dropIfUnwanted(segalloc_pool pool) {
    std::unique_lock alone(launching_, library_.timeout());
    TORCH_CHECK(alone, "another thread is still using the communicator");
    if (taken_.contains(pool.id) && !wanted().contains(pool.id)) library_.check(remove(pool, std::numeric_limits<int>::max()));
    hasUnwantedPools_ = !std::ranges::includes(wanted(), taken_);
  }

  void addWindow(void* start, void* window) {
    std::lock_guard lock(mutex_);
    if (window) windows_[start] = window;
  }

  void forgetWindow(void* window) {
    std::lock_guard lock(mutex_);
    std::erase_if(windows_, [&](auto& entry) { return entry.second == window; });
  }

  // Returns null if there is none, or if the communicator's end will take it down.
  void* windowAt(void* start) {
    std::lock_guard lock(mutex_);
    return windows_.contains(start) && !ended_ ? windows_[start] : nullptr;
  }

  // Deregisters everything, so that the communicator can be destroyed.
  void detach() {
    if (!end()) return;
    auto status = library_->nccl_detach(allocator_, handle);
    status == SEGALLOC_BUSY ? library_.check(status) : library_.warn(status);
  }

  // Stops the work, deregisters everything and destroys the communicator. A failure leaves the caller nothing to do, so it only warns.
  void abort() {
    auto status = library_->nccl_abort(allocator_, handle);
    if (status == SEGALLOC_INVALID) {
      real.CommAbort(handle);
    } else {
      library_.warn(status);
    }
  }

  // Says that nothing more is to be registered, and reports whether the communicator is attached.
  bool end() {
    std::lock_guard lock(ending_);
    ended_ = true;
    return attached_;
  }

 private:
  friend class Lock;

  std::set<uint64_t> wanted() {
    std::lock_guard lock(mutex_);
    return wanted_;
  }

  // It needs launching_ alone. After a failure the next launch tries again, so no rank goes on with less registered than its peers.
  void apply() {
    auto applied = wanted();
    if (attach()) {
      for (uint64_t pool : applied) {
        if (!taken_.contains(pool)) add({pool});
      }
      // The unfinished work may be waiting for the caller's next operation, so a pool that it holds up is left to dropIfUnwanted.
      for (uint64_t pool : std::set(taken_)) {
        if (!applied.contains(pool)) remove({pool}, 1);
      }
      hasUnwantedPools_ = taken_ != applied;
    }
    std::lock_guard lock(mutex_);
    outdated_ = wanted_ != applied;
  }

  // Reports whether the communicator is attached. An NCCL that is too old is so on every rank, and then none registers.
  bool attach() {
    std::lock_guard lock(ending_);
    if (ended_ || attached_) return !ended_;
    allocator_ = library_.open(device);
    attaching_ = true;
    auto status = library_->nccl_attach(allocator_, handle, takesEveryPool_ ? 0 : SEGALLOC_ATTACH_NO_POOLS);
    attached_ = status == SEGALLOC_OK || status == SEGALLOC_BUSY;
    if (status == SEGALLOC_UNAVAILABLE) {
      TORCH_WARN_ONCE("segalloc registers no memory, so NCCL copies: ", library_->last_error());
      return false;
    }
    library_.check(status);
    return true;
  }

  void add(segalloc_pool pool) {
    auto status = library_->nccl_add_pool(allocator_, handle, pool);
    if (status == SEGALLOC_INVALID) {
      TORCH_WARN_ONCE("segalloc leaves a pool unregistered, so NCCL copies (", library_->last_error(), "). Unless the pool has gone, ",
                      "that is because NVLS can hang on registered memory before NCCL 2.32.3: use that version, or set NCCL_NVLS_ENABLE=0");
    } else {
      library_.check(status);
    }
    taken_.insert(pool.id);
    if (pool.id == 0) takesDefaultPool_ = status == SEGALLOC_OK;
  }

  // A pool that has been closed since is invalid, and is deregistered as its segments go.
  segalloc_status remove(segalloc_pool pool, int milliseconds) {
    auto status = library_->nccl_remove_pool(allocator_, handle, pool, milliseconds);
    if (status != SEGALLOC_OK && status != SEGALLOC_INVALID) return status;
    taken_.erase(pool.id);
    if (pool.id == 0) takesDefaultPool_ = false;
    return SEGALLOC_OK;
  }

  Library& library_;
  std::atomic<bool> takesEveryPool_{false}, takesDefaultPool_{false}, hasUnwantedPools_{false};
  std::atomic<bool> outdated_{false};  // What is wanted has changed since it was last applied.

  // Launches share it. Until the communicator is attached, it is all that keeps them from a registration.
  std::shared_timed_mutex launching_;
  std::set<uint64_t> taken_;

  std::mutex ending_;  // It is taken second, and keeps an attach and an abort apart.
  std::atomic<bool> attaching_{false};  // It is set before the first attempt, for good.
  std::atomic<bool> attached_{false}, ended_{false};
  segalloc_allocator allocator_{};

  std::mutex mutex_;  // It is taken last.
  std::set<uint64_t> wanted_;
  std::map<void*, uint64_t> poolOf_;  // by the segments that PyTorch has registered
  std::map<void*, void*> windows_;    // by their segments
};

}  // namespace segalloc_torch::nccl
