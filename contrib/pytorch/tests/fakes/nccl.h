// A fake NCCL of one rank out of two, and a process group that uses it in the way that PyTorch's does.
// A call that would race in the real library aborts, as does one on a communicator that has gone.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <string>

#include "gpu.h"

struct ncclComm {
  int gpu = 0;
  std::map<uintptr_t, size_t> registered{};
  std::set<void*> windows{};
  std::vector<std::string> calls{};  // those that end registrations or the communicator
  std::atomic<bool> inUse{false}, revoked{false}, gone{false};
  std::atomic<bool> launchesBlock{false}, blocked{false};  // until a revoke
  bool refusesRegistrations = false;
  bool nonblocking = false;
  int pollsPerLaunch = 20;
  std::atomic<int> pollsLeft{0};  // until a non-blocking launch has ended
  std::atomic<bool> polled{false};

  struct Launch {
    void *send, *receive;
    bool sendRegistered, receiveRegistered;
  };
  std::vector<Launch> launches{};
};

extern "C" {
int ncclCommRegister(ncclComm*, void*, size_t, void**);
int ncclCommDeregister(ncclComm*, void*);
int ncclCommWindowRegister(ncclComm*, void*, size_t, void**, int);
int ncclCommWindowDeregister(ncclComm*, void*);
int ncclCommGetAsyncError(ncclComm*, int*);
int ncclCommFinalize(ncclComm*);
int ncclCommDestroy(ncclComm*);
int ncclCommAbort(ncclComm*);
int ncclGroupStart();
int ncclGroupEnd();
int ncclAllGather(void*, void*, size_t, int, ncclComm*, fake::Stream);
int ncclSend(void*, size_t, int, int, ncclComm*, fake::Stream);
}

namespace fake {

class ProcessGroup {
 public:
  ncclComm comm;

  // With the hook's variable on, it calls a function between its snapshot and its joining the groups that the hook knows.
  explicit ProcessGroup(const std::function<void()>& duringSeeding = [] {});

  // These report whether NCCL has succeeded. The buffers are in bytes.
  bool allGather(void* send, void* receive, size_t size, Stream stream = nullptr);
  bool together(const std::function<void()>& operations);

  void registerPool(c10::MempoolId_t pool, bool asWindows = false);
  void deregisterPool(c10::MempoolId_t pool);
  int state();
  void destroy();
  void abort();

 private:
  static void attachHook();
  static void hook(const c10::cuda::CUDACachingAllocator::TraceEntry& event);
  void add(size_t address, size_t size, bool window);
  void remove(size_t address, bool window);

  std::map<c10::MempoolId_t, bool> pools_;  // whether each is registered as windows
  std::map<size_t, void*> handles_;
  bool destroyed_ = false;
};

}  // namespace fake
