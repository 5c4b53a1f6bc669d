// A communicator's lock. While a thread holds it, nothing is registered with that communicator or deregistered.
#pragma once

#include <thread>

#include "communicator.h"

namespace segalloc_torch::nccl {

class Lock {
 public:
  // A communicator that has failed cannot be locked, and has no need to be: segalloc leaves it alone until its abort or its destruction.
  enum class IfFailed { raise, goOn };

  explicit Lock(std::shared_ptr<Communicator> comm, IfFailed ifFailed = IfFailed::raise)
      : comm_(std::move(comm)), library_(comm_->library_), shared_(comm_->launching_, library_.timeout()) {
    TORCH_CHECK(shared_, "another thread is still registering memory with the communicator");
    if (!comm_->attached_) return;
    auto status = library_->nccl_lock(comm_->allocator_, comm_->handle);
    held_ = status == SEGALLOC_OK;
    if (ifFailed == IfFailed::raise || status == SEGALLOC_BUSY) library_.check(status);
  }

  // To unlock waits for a call that a non-blocking communicator has not finished, so that is left to another thread.
  ~Lock() {
    if (!held_) return;
    auto unlock = [comm = comm_] { comm->library_->nccl_unlock(comm->allocator_, comm->handle); };
    comm_->state() == inProgress ? std::thread(unlock).detach() : unlock();
  }

  // Keeps a block from reuse until the work that a stream gets under the lock has ended, since a peer writes straight into it, and
  // may still do so after an abort. The block may be null. It is no error that it has been freed, or that it spans pages.
  void use(const void* block, Stream stream) {
    if (!held_) return;
    auto status = library_->nccl_use(comm_->allocator_, comm_->handle, block, stream);
    if (status != SEGALLOC_INVALID) library_.check(status);
  }

  // Lets the lock go after a call that has given a result, and returns the result of seeing that call through.
  // It throws if the communicator has been aborted meanwhile, since NCCL then reports success for work that it has not done.
  Result finish(Result result) {
    if (!held_) return result;
    auto deadline = std::chrono::steady_clock::now() + nonblockingTimeout();
    while (result == inProgress && !comm_->ended_) {
      TORCH_CHECK(std::chrono::steady_clock::now() < deadline, "the call has not ended within TORCH_NCCL_NONBLOCKING_TIMEOUT");
      std::this_thread::yield();
      result = comm_->state();
    }
    held_ = false;
    library_.check(library_->nccl_unlock(comm_->allocator_, comm_->handle));
    return result;
  }

 private:
  // This is how long PyTorch itself would wait.
  static std::chrono::seconds nonblockingTimeout() {
    static const char* set = std::getenv("TORCH_NCCL_NONBLOCKING_TIMEOUT");
    static const std::chrono::seconds timeout(set && *set ? std::atoi(set) : 30 * 60);
    return timeout;
  }

  std::shared_ptr<Communicator> comm_;
  Library& library_;
  std::shared_lock<std::shared_timed_mutex> shared_;
  bool held_ = false;
};

}  // namespace segalloc_torch::nccl
