// Sends PyTorch's calls to NCCL through class Launches. PyTorch offers no other way to keep its registrations apart from its launches.
#pragma once

#include "../trackers.h"
#include "imports.h"
#include "launches.h"

namespace segalloc_torch::nccl {

class Redirect {
 public:
  // It redirects the calls of the library that holds an address.
  static void install(const void* inPyTorch, Launches& launches) {
    Imports imports(inPyTorch, "nccl");
    if (!imports.has("ncclCommRegister")) {
      // If PyTorch has NCCL built in, nothing could make a registration safe.
      setenv("NCCL_LOCAL_REGISTER", "0", 0);
      return;
    }
    launches_ = &launches;
#define FIND(name) real.name = reinterpret_cast<decltype(real.name)>(imports.find("nccl" #name))
#define REPLACE(name) \
  FIND(name);         \
  imports.replace("nccl" #name, reinterpret_cast<void*>(static_cast<decltype(real.name)>(name)))
    FIND(CommCount);
    FIND(CommUserRank);
    FIND(CommCuDevice);
    REPLACE(CommGetAsyncError);
    REPLACE(CommFinalize);
    REPLACE(CommDestroy);
    REPLACE(CommAbort);
    REPLACE(CommRegister);
    REPLACE(CommDeregister);
    REPLACE(CommWindowRegister);
    REPLACE(CommWindowDeregister);
    REPLACE(GroupStart);
    REPLACE(GroupEnd);
    REPLACE(AllReduce);
    REPLACE(Reduce);
    REPLACE(ReduceScatter);
    REPLACE(AllGather);
    REPLACE(AlltoAll);
    REPLACE(Broadcast);
    REPLACE(Bcast);
    REPLACE(Gather);
    REPLACE(Scatter);
    REPLACE(Send);
    REPLACE(Recv);
#undef REPLACE
#undef FIND
  }

 private:
  // How large a buffer is, in multiples of an operation's count.
  enum class Extent { none, one, allRanks, oneAtRoot, allRanksAtRoot };

  struct Shape {
    Extent send, receive;
    size_t count;
    Type type;
    int root = 0;
  };

  static size_t bytes(Extent extent, const Shape& shape, const Communicator& comm) {
    bool rootOnly = extent == Extent::oneAtRoot || extent == Extent::allRanksAtRoot;
    if (extent == Extent::none || (rootOnly && comm.rank != shape.root)) return 0;
    bool all = extent == Extent::allRanks || extent == Extent::allRanksAtRoot;
    return shape.count * sizeOf(shape.type) * (all ? comm.ranks : 1);
  }

  // PyTorch expects a result of NCCL's and no exception, so the cause of a failure goes into a warning.
  template <typename Body>
  static Result attempt(Body body) noexcept {
    try {
      return body();
    } catch (const c10::Error& e) {
      TORCH_WARN("segalloc has failed a call to NCCL: ", e.what_without_backtrace());
    } catch (const std::exception& e) {
      TORCH_WARN("segalloc has failed a call to NCCL: ", e.what());
    }
    if (Launches::inGroup()) Launches::failGroup();
    return systemError;
  }

  template <typename Call>
  static Result enqueue(void* send, void* receive, Shape shape, Comm handle, Stream stream, Call call) {
    return attempt([&] {
      auto comm = launches_->find(handle);
      return launches_->enqueue(comm, stream, {send, bytes(shape.send, shape, *comm)}, {receive, bytes(shape.receive, shape, *comm)}, call);
    });
  }

  static Result CommFinalize(Comm comm) {
    return attempt([&] { return launches_->finalize(comm); });
  }

  static Result CommGetAsyncError(Comm comm, Result* out) { return launches_->getState(comm, out); }

  static Result CommDestroy(Comm comm) {
    return attempt([&] { return launches_->destroy(comm); });
  }

  static Result CommAbort(Comm comm) {
    return attempt([&] { return launches_->abort(comm); });
  }

  // PyTorch's handle for a registration is the segment's address.
  static Result CommRegister(Comm comm, void* start, size_t, void** handle) {
    *handle = start;
    return attempt([&] { return launches_->registerSegment(comm, start), success; });
  }

  // Outside its hook, PyTorch deregisters only whole pools.
  static Result CommDeregister(Comm comm, void* handle) {
    bool withItsPool = !Trackers::inCallback();
    return attempt([&] { return launches_->deregisterSegment(comm, handle, withItsPool), success; });
  }

  static Result CommWindowRegister(Comm comm, void* start, size_t size, void** window, int flags) {
    return attempt([&] { return launches_->registerWindow(comm, start, size, window, flags); });
  }

  static Result CommWindowDeregister(Comm comm, void* window) {
    return attempt([&] { return launches_->deregisterWindow(launches_->find(comm), window); });
  }

  static Result GroupStart() { return launches_->startGroup(); }

  static Result GroupEnd() {
    return attempt([] { return launches_->endGroup(); });
  }

  static Result AllReduce(void* send, void* receive, size_t count, Type type, Reduction op, Comm comm, Stream stream) {
    return enqueue(send, receive, {Extent::one, Extent::one, count, type}, comm, stream,
                   [&](void* from, void* to) { return real.AllReduce(from, to, count, type, op, comm, stream); });
  }

  static Result Reduce(void* send, void* receive, size_t count, Type type, Reduction op, int root, Comm comm, Stream stream) {
    return enqueue(send, receive, {Extent::one, Extent::oneAtRoot, count, type, root}, comm, stream,
                   [&](void* from, void* to) { return real.Reduce(from, to, count, type, op, root, comm, stream); });
  }

  static Result ReduceScatter(void* send, void* receive, size_t count, Type type, Reduction op, Comm comm, Stream stream) {
    return enqueue(send, receive, {Extent::allRanks, Extent::one, count, type}, comm, stream,
                   [&](void* from, void* to) { return real.ReduceScatter(from, to, count, type, op, comm, stream); });
  }

  static Result AllGather(void* send, void* receive, size_t count, Type type, Comm comm, Stream stream) {
    return enqueue(send, receive, {Extent::one, Extent::allRanks, count, type}, comm, stream,
                   [&](void* from, void* to) { return real.AllGather(from, to, count, type, comm, stream); });
  }

  static Result AlltoAll(void* send, void* receive, size_t count, Type type, Comm comm, Stream stream) {
    return enqueue(send, receive, {Extent::allRanks, Extent::allRanks, count, type}, comm, stream,
                   [&](void* from, void* to) { return real.AlltoAll(from, to, count, type, comm, stream); });
  }

  static Result Broadcast(void* send, void* receive, size_t count, Type type, int root, Comm comm, Stream stream) {
    return enqueue(send, receive, {Extent::oneAtRoot, Extent::one, count, type, root}, comm, stream,
                   [&](void* from, void* to) { return real.Broadcast(from, to, count, type, root, comm, stream); });
  }

  static Result Bcast(void* buffer, size_t count, Type type, int root, Comm comm, Stream stream) {
    return enqueue(buffer, buffer, {Extent::oneAtRoot, Extent::one, count, type, root}, comm, stream,
                   [&](void*, void* to) { return real.Bcast(to, count, type, root, comm, stream); });
  }

  static Result Gather(void* send, void* receive, size_t count, Type type, int root, Comm comm, Stream stream) {
    return enqueue(send, receive, {Extent::one, Extent::allRanksAtRoot, count, type, root}, comm, stream,
                   [&](void* from, void* to) { return real.Gather(from, to, count, type, root, comm, stream); });
  }

  static Result Scatter(void* send, void* receive, size_t count, Type type, int root, Comm comm, Stream stream) {
    return enqueue(send, receive, {Extent::allRanksAtRoot, Extent::one, count, type, root}, comm, stream,
                   [&](void* from, void* to) { return real.Scatter(from, to, count, type, root, comm, stream); });
  }

  static Result Send(void* buffer, size_t count, Type type, int peer, Comm comm, Stream stream) {
    return enqueue(buffer, nullptr, {Extent::one, Extent::none, count, type}, comm, stream,
                   [&](void* from, void*) { return real.Send(from, count, type, peer, comm, stream); });
  }

  static Result Recv(void* buffer, size_t count, Type type, int peer, Comm comm, Stream stream) {
    return enqueue(nullptr, buffer, {Extent::none, Extent::one, count, type}, comm, stream,
                   [&](void*, void* to) { return real.Recv(to, count, type, peer, comm, stream); });
  }

  static inline Launches* launches_ = nullptr;
};

}  // namespace segalloc_torch::nccl
