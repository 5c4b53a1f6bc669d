// The buffers of one collective, send or receive.
//
// NCCL hangs if one rank's buffer is registered and its peer's is not. So where a communicator registers
// the default pool, a buffer that lies in no one segment is staged: NCCL gets a copy that does.
// Such a buffer is another library's or another process's, or spans pages from before the communicator.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/cuda/CUDAGuard.h>

#include "../sources.h"
#include "../streams.h"
#include "lock.h"

namespace segalloc_torch::nccl {

// What operations need of the allocator.
class Memory {
 public:
  // Allocates from the default pool, or during a capture from the graph's.
  virtual c10::DataPtr allocateStage(size_t size, c10::DeviceIndex device, Stream stream) = 0;
  // Tells segalloc if a stream has joined a capture.
  virtual void noticeStream(c10::DeviceIndex device, Stream stream) = 0;
  // Tells segalloc of the graphs that have been destroyed.
  virtual void collectGraphs() = 0;

 protected:
  ~Memory() = default;
};

struct Buffer {
  char* start = nullptr;
  size_t size = 0;  // It is 0 on a rank where NCCL ignores the buffer.

  Buffer() = default;
  Buffer(void* start, size_t size) : start(static_cast<char*>(start)), size(start ? size : 0) {}

  char* end() const { return start + size; }
};

class Operation {
 public:
  std::shared_ptr<Communicator> comm;
  Buffer send, receive;  // These are what NCCL is to be given.

  Operation(std::shared_ptr<Communicator> comm, Stream stream, Buffer send, Buffer receive)
      : comm(std::move(comm)), send(send), receive(receive), stream_(stream) {}

  // Makes sure that NCCL finds the buffers as it does on the other ranks. It comes before the communicator is locked.
  void prepare(Library& library, Memory& memory) {
    if (!comm->attached()) return;
    memory.noticeStream(comm->device, stream_);
    for (auto* start : {send.start, receive.start}) {
      if (!comm->hasUnwantedPools()) break;
      if (auto segment = library.segmentAt(comm->device, start)) comm->dropIfUnwanted(segment->pool);
    }
    if (!comm->takesDefaultPool()) return;
    // NCCL takes another path for an operation that is in place, so buffers that overlap are staged as one.
    bool overlap = send.start == receive.start || (send.start < receive.end() && receive.start < send.end());
    if (overlap) {
      char* start = std::min(send.start, receive.start);
      stageIfNeeded(library, memory, {start, static_cast<size_t>(std::max(send.end(), receive.end()) - start)}, {&send, &receive});
    } else {
      stageIfNeeded(library, memory, send, {&send});
      stageIfNeeded(library, memory, receive, {&receive});
    }
  }

  // The program keeps the tensors of a graph for as long as that graph. Even so segalloc must know of
  // the graph, because NCCL crashes if that is destroyed after a communicator that has been revoked.
  void use(Lock& lock) const {
    if (!comm->attached()) return;
    bool captured = captureOf(stream_).has_value();
    if (captured) comm->inGraphs = true;
    lock.use(nullptr, stream_);
    if (captured) return;
    for (void* block : blocks_) lock.use(block, stream_);
  }

  // Follows the launch.
  void copyBack() const {
    if (result_) copy(result_, receive.start, receive.size);
  }

 private:
  void stageIfNeeded(Library& library, Memory& memory, Buffer whole, std::initializer_list<Buffer*> parts) {
    if (whole.size == 0) return;
    auto segment = library.segmentAt(comm->device, whole.start);
    if (segment && whole.end() <= segment->start + segment->size && !Sources::legacyHandleOf(segment->start)) {
      // In a MemPool, timing must not decide when a block comes back: the ranks count on having the same offsets.
      if (segment->pool.id == 0) blocks_.push_back(whole.start);
      return;
    }
    auto* stage = static_cast<char*>(stages_.emplace_back(memory.allocateStage(whole.size, comm->device, stream_)).get());
    blocks_.push_back(stage);
    for (Buffer* part : parts) {
      char* staged = stage + (part->start - whole.start);
      if (part == &send && send.size > 0) copy(staged, send.start, send.size);
      if (part == &receive && receive.size > 0) result_ = receive.start;
      part->start = staged;
    }
  }

  void copy(void* to, const void* from, size_t size) const {
    c10::cuda::CUDAGuard guard(comm->device);  // Every GPU's default stream has the handle 0.
    C10_CUDA_CHECK(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream_));
  }

  Stream stream_;
  std::vector<void*> blocks_;  // of the default pool
  std::vector<c10::DataPtr> stages_;
  void* result_ = nullptr;  // It is the caller's receive buffer, if that is staged.
};

}  // namespace segalloc_torch::nccl
