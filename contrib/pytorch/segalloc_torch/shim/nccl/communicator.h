// One of PyTorch's NCCL communicators, and the pools that are registered with it.
//
// PyTorch's hook says what is to be registered, and segalloc's hooks make the calls. They hold a lock that launches take too,
// miss no segment that comes or goes while a communicator is seeded, and keep a segment mapped until it has been deregistered.
#pragma once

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

  Communicator(Library& library, Comm comm) : handle(comm), library_(library) {
    int ordinal = 0;
    bool known = real.CommUserRank(comm, &rank) == success && real.CommCount(comm, &ranks) == success &&
                 real.CommCuDevice(comm, &ordinal) == success;
    TORCH_CHECK(known, "the NCCL communicator is not ready, or has failed");
    device = static_cast<c10::DeviceIndex>(ordinal);
  }

  // While it lives, nothing is registered or deregistered.
  class Lock {
   public:
    // If the communicator has failed, it throws, unless that is allowed. Nothing is then registered or deregistered until it ends.
    explicit Lock(Communicator& comm, bool mayHaveFailed = false) : comm_(comm), shared_(comm.attaching_, comm.library_.timeout()) {
      TORCH_CHECK(shared_, "another thread is still registering memory with the communicator");
      if (!comm.attached_) return;
      auto status = comm.library_->nccl_lock(comm.allocator_, comm.handle);
      held_ = status == SEGALLOC_OK;
      if (!mayHaveFailed || status == SEGALLOC_BUSY) comm.library_.check(status);
    }

    ~Lock() {
      if (held_) comm_.library_->nccl_unlock(comm_.allocator_, comm_.handle);
    }

    // Keeps a block, which may be null, from reuse until the work that a stream gets under the lock has ended. A peer writes
    // straight into the block, and may still do so after an abort. It is no error that the block has been freed, or spans pages.
    void use(const void* block, Stream stream) {
      if (!held_) return;
      auto status = comm_.library_->nccl_use(comm_.allocator_, comm_.handle, block, stream);
      if (status != SEGALLOC_INVALID) comm_.library_.check(status);
    }

    // It throws if the communicator has been aborted meanwhile, since NCCL then reports success for work that it has not done.
    void finish() {
      if (std::exchange(held_, false)) comm_.library_.check(comm_.library_->nccl_unlock(comm_.allocator_, comm_.handle));
    }

   private:
    Communicator& comm_;
    std::shared_lock<std::shared_timed_mutex> shared_;
    bool held_ = false;
  };

  // Whether the default pool is registered. Every buffer that NCCL is given must then be.
  bool takesDefaultPool() const { return takesDefaultPool_; }

  bool attached() const { return attached_; }

  void wantEveryPool() {
    if (!everyPool_.exchange(true)) want(nullptr, segalloc_pool{});
  }

  // PyTorch has registered a segment, which stands for all of its pool.
  void want(void* segment, segalloc_pool pool) {
    std::lock_guard lock(mutex_);
    poolOf_[segment] = pool.id;
    if (wanted_.insert(pool.id).second) outdated_ = true;
  }

  // PyTorch has deregistered a segment: because that is going, or else with all of its pool. The pool is left
  // to the next launch. What follows may be an abort, and to deregister before that crashes a peer that is late.
  void forget(void* segment, bool withItsPool) {
    std::lock_guard lock(mutex_);
    auto known = poolOf_.extract(segment);
    if (known && withItsPool && !everyPool_ && wanted_.erase(known.mapped())) outdated_ = true;
  }

  // Registers what is wanted, unless a launch is under way. That may last for as long as a peer likes, and the caller may be an allocation.
  void tryUpdate() {
    if (!outdated_) return;
    if (std::unique_lock alone(attaching_, std::try_to_lock); alone) apply();
  }

  // Registers what is wanted, before a launch.
  void update() {
    TORCH_CHECK(!ended_, "the NCCL communicator has been aborted");
    if (!outdated_) return;
    std::unique_lock alone(attaching_, library_.timeout());
    TORCH_CHECK(alone, "another thread is still using the communicator");
    apply();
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
  // It needs attaching_ alone. After a failure the next launch tries again, so no rank goes on with less registered than its peers.
  void apply() {
    std::unique_lock lock(mutex_);
    auto wanted = wanted_;
    outdated_ = false;
    lock.unlock();
    try {
      if (!attach()) return;
      for (uint64_t pool : wanted) {
        if (!taken_.contains(pool)) add({pool});
      }
      for (uint64_t pool : std::set(taken_)) {
        if (!wanted.contains(pool)) remove({pool});
      }
    } catch (...) {
      outdated_ = true;
      throw;
    }
  }

  // Reports whether the communicator is attached. An NCCL that is too old is so on every rank, and then none registers.
  bool attach() {
    std::lock_guard lock(ending_);
    if (ended_ || attached_) return !ended_;
    allocator_ = library_.open(device);
    auto status = library_->nccl_attach(allocator_, handle, everyPool_ ? 0 : SEGALLOC_ATTACH_NO_POOLS);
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
      TORCH_WARN_ONCE("segalloc does not register its memory, so NCCL copies: NVLS can hang on registered memory before NCCL 2.32.3. ",
                      "Use that version, or set NCCL_NVLS_ENABLE=0");
    } else {
      library_.check(status);
    }
    taken_.insert(pool.id);
    if (pool.id == 0) takesDefaultPool_ = status == SEGALLOC_OK;
  }

  // A pool that has been closed since is deregistered as its segments go.
  void remove(segalloc_pool pool) {
    auto status = library_->nccl_remove_pool(allocator_, handle, pool);
    if (status != SEGALLOC_INVALID) library_.check(status);
    taken_.erase(pool.id);
    if (pool.id == 0) takesDefaultPool_ = false;
  }

  Library& library_;
  std::atomic<bool> everyPool_{false}, outdated_{false}, takesDefaultPool_{false};

  // Launches share it. Until the communicator is attached, it is all that keeps them from a registration.
  std::shared_timed_mutex attaching_;
  std::set<uint64_t> taken_;

  std::mutex ending_;  // It is taken second, and keeps an attach and an abort apart.
  std::atomic<bool> attached_{false}, ended_{false};
  segalloc_allocator allocator_{};

  std::mutex mutex_;  // It is taken last.
  std::set<uint64_t> wanted_;
  std::map<void*, uint64_t> poolOf_;  // by the segments that PyTorch has registered
};

}  // namespace segalloc_torch::nccl
