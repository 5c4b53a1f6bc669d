// The calls of the NCCL that PyTorch has loaded. They are declared here, so that the shim builds without NCCL's header.
#pragma once

#include <cuda_runtime_api.h>
#include <segalloc.h>

#include <iterator>

namespace segalloc_torch::nccl {

using Comm = segalloc_comm;
using Stream = cudaStream_t;

enum Result : int { success = 0, systemError = 2, inProgress = 7 };
enum Type : int;
enum Reduction : int;

inline size_t sizeOf(Type type) {
  // The integers of 8, 32 and 64 bits, each signed and not; the floats of 16, 32 and 64; bfloat16; and two floats of 8.
  constexpr size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return static_cast<size_t>(type) < std::size(sizes) ? sizes[type] : 0;
}

// One that this version of NCCL lacks is null.
struct Api {
  Result (*CommCount)(Comm, int*);
  Result (*CommUserRank)(Comm, int*);
  Result (*CommCuDevice)(Comm, int*);
  Result (*CommGetAsyncError)(Comm, Result*);
  Result (*CommFinalize)(Comm);
  Result (*CommDestroy)(Comm);
  Result (*CommAbort)(Comm);
  Result (*CommRegister)(Comm, void*, size_t, void**);
  Result (*CommDeregister)(Comm, void*);
  Result (*CommWindowRegister)(Comm, void*, size_t, void**, int);
  Result (*CommWindowDeregister)(Comm, void*);
  Result (*GroupStart)();
  Result (*GroupEnd)();
  Result (*AllReduce)(void*, void*, size_t, Type, Reduction, Comm, Stream);
  Result (*Reduce)(void*, void*, size_t, Type, Reduction, int, Comm, Stream);
  Result (*ReduceScatter)(void*, void*, size_t, Type, Reduction, Comm, Stream);
  Result (*AllGather)(void*, void*, size_t, Type, Comm, Stream);
  Result (*AlltoAll)(void*, void*, size_t, Type, Comm, Stream);
  Result (*Broadcast)(void*, void*, size_t, Type, int, Comm, Stream);
  Result (*Bcast)(void*, size_t, Type, int, Comm, Stream);
  Result (*Gather)(void*, void*, size_t, Type, int, Comm, Stream);
  Result (*Scatter)(void*, void*, size_t, Type, int, Comm, Stream);
  Result (*Send)(void*, size_t, Type, int, Comm, Stream);
  Result (*Recv)(void*, size_t, Type, int, Comm, Stream);
};

// It is filled once, by install.
inline Api real;

}  // namespace segalloc_torch::nccl
