// What becomes of PyTorch's calls to NCCL. NCCL looks buffers up in a communicator's registrations when an operation
// is enqueued and when its group ends, and has no lock for them. So both happen under the communicator's lock here.
#pragma once

#include <future>

#include "../settings.h"
#include "operation.h"

namespace segalloc_torch::nccl {

class Launches {
 public:
  Launches(Library& library, Memory& memory) : library_(library), memory_(memory) {}

  // PyTorch has attached a tracker. With its variable on, it does that before it makes a communicator.
  void expectRegistrations() {
    Dl_info nccl;
    if (real.CommRegister && dladdr(reinterpret_cast<void*>(real.CommRegister), &nccl)) setenv("SEGALLOC_NCCL", nccl.dli_fname, 1);
    if (!registersEverySegment()) return;
    setenv("NCCL_NVLS_UB_SIZE", "0", 0);  // Otherwise a rank waits for the others in a loop that no abort can end.
    hookTakesAll_ = true;
  }

  void registerSegment(Comm handle, void* start) {
    auto comm = find(handle);
    if (auto segment = library_.segmentAt(comm->device, start)) comm->want(start, segment->pool);
    comm->tryUpdate();
  }

  void deregisterSegment(Comm handle, void* start, bool withItsPool) {
    if (auto comm = ifKnown(handle)) comm->forget(start, withItsPool);
  }

  Result registerWindow(Comm handle, void* start, size_t size, void** window, int flags) {
    auto comm = find(handle);
    Lock lock(comm);
    Result result = lock.finish(real.CommWindowRegister(handle, start, size, window, flags));
    if (result == success) comm->addWindow(start, *window);
    return result;
  }

  Result deregisterWindow(std::shared_ptr<Communicator> comm, void* window) {
    Lock lock(comm, Lock::IfFailed::goOn);
    comm->forgetWindow(window);
    return lock.finish(real.CommWindowDeregister(comm->handle, window));
  }

  // Ends the windows of a segment that is about to be unmapped, which PyTorch's hook leaves if it throws.
  void deregisterWindowsAt(void* start) {
    std::unique_lock lock(mutex_);
    auto all = comms_;
    lock.unlock();
    for (auto& [handle, comm] : all) {
      if (void* window = comm->windowAt(start)) deregisterWindow(comm, window);
    }
  }

  Result finalize(Comm handle) {
    auto comm = ifKnown(handle);
    if (!comm) return real.CommFinalize(handle);
    Lock lock(comm, Lock::IfFailed::goOn);
    return lock.finish(real.CommFinalize(handle));
  }

  Result getState(Comm handle, Result* out) {
    auto comm = ifKnown(handle);
    if (!comm) return real.CommGetAsyncError(handle, out);
    *out = comm->state();
    return success;
  }

  std::shared_ptr<Communicator> find(Comm handle) {
    auto comm = ifKnown(handle);
    if (!comm) {
      auto made = std::make_shared<Communicator>(library_, handle);
      std::lock_guard lock(mutex_);
      comm = comms_.emplace(handle, made).first->second;
    }
    if (hookTakesAll_) comm->wantEveryPool();
    return comm;
  }

  Result enqueue(std::shared_ptr<Communicator> comm, Stream stream, Buffer send, Buffer receive,
                 const std::function<Result(void* send, void* receive)>& call) {
    comm->update();
    std::vector<Operation> alone;
    Operation& operation = alone.emplace_back(comm, stream, send, receive);
    operation.prepare(library_, memory_);
    auto staged = [&] { return call(operation.send.start, operation.receive.start); };
    if (group().depth == 0) return launch(alone, staged);
    Lock lock(comm);
    Result result = staged();
    group().operations.push_back(std::move(operation));
    return result;
  }

  Result startGroup() {
    group().depth++;
    return real.GroupStart();
  }

  Result endGroup() {
    if (group().depth == 0 || --group().depth > 0) return real.GroupEnd();
    Group ending = std::exchange(group(), {});
    bool ended = false;
    auto end = [&] {
      ended = true;
      return real.GroupEnd();
    };
    try {
      return launch(ending.operations, end);
    } catch (...) {
      if (ended) throw;
      failGroup();
      end();
      throw;
    }
  }

  // Has NCCL drop the operations of this thread's group, as it does after any call in it that is invalid. Its log then complains of a null communicator.
  static void failGroup() { real.Send(nullptr, 0, Type{}, 0, nullptr, nullptr); }

  static bool inGroup() { return group().depth > 0; }

  Result destroy(Comm handle) {
    if (auto comm = ifKnown(handle)) comm->detach();
    erase(handle);
    return real.CommDestroy(handle);
  }

  // The aborts of one group run side by side, as in NCCL: each may wait for the kernels of the others. The group's end waits for them.
  Result abort(Comm handle) {
    auto comm = ifKnown(handle);
    if (!comm || !comm->end()) {
      erase(handle);
      return real.CommAbort(handle);
    }
    auto aborted = std::async(std::launch::async, [this, comm] {
      comm->abort();
      erase(comm->handle);
    });
    if (comm->inGraphs) std::thread([this] { memory_.collectGraphs(); }).detach();  // The abort waits until its graphs are known to be gone.
    if (inGroup()) group().aborts.push_back(std::move(aborted));
    return success;
  }

 private:
  struct Group {
    int depth = 0;
    std::vector<Operation> operations;
    std::vector<std::future<void>> aborts;  // To destroy one waits for it, which takes at most the timeout.
  };

  static Group& group() {
    thread_local Group current;
    return current;
  }

  Result launch(const std::vector<Operation>& operations, const std::function<Result()>& call) {
    std::map<std::shared_ptr<Communicator>, std::optional<Lock>> locks;  // All threads take them in this order.
    for (auto& operation : operations) locks[operation.comm];
    for (auto& [comm, lock] : locks) lock.emplace(comm);
    for (auto& operation : operations) operation.use(*locks[operation.comm]);
    Result begun = call();
    Result result = locks.empty() ? begun : success;
    for (auto& [comm, lock] : locks) {
      if (Result own = lock->finish(begun); own != success && (result == success || result == inProgress)) result = own;
    }
    if (result != success && result != inProgress) return result;
    for (auto& operation : operations) operation.copyBack();
    return result;
  }

  std::shared_ptr<Communicator> ifKnown(Comm handle) {
    std::lock_guard lock(mutex_);
    auto found = comms_.find(handle);
    return found == comms_.end() ? nullptr : found->second;
  }

  void erase(Comm handle) {
    std::lock_guard lock(mutex_);
    comms_.erase(handle);
  }

  Library& library_;
  Memory& memory_;
  std::atomic<bool> hookTakesAll_{false};

  std::mutex mutex_;
  std::map<Comm, std::shared_ptr<Communicator>> comms_;
};

}  // namespace segalloc_torch::nccl
