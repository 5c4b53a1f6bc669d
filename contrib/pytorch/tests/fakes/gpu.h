// Two fake GPUs, behind CUDA's driver and runtime calls. Their memory is only addresses, and their work ends
// when a test says so or a call waits for it. A call that would crash or break a capture on a real one aborts.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <vector>

struct CUgraphNode_st {
  std::vector<CUgraphNode_st*> dependencies;
};

struct CUstream_st {
  int gpu = 0;
  bool external = false;  // PyTorch has not made it
  unsigned long long serial = 0;
  std::vector<CUgraphNode_st*> latestNodes{};  // during a capture
  std::vector<const void*> work{};  // the address that each piece uses
  size_t done = 0;                  // pieces
  unsigned long long capture = 0;
  bool invalidated = false, destroyed = false;
};

struct CUevent_st {
  int gpu = 0;
  CUstream_st* stream = nullptr;
  size_t behind = 0;
};

namespace fake {

using Stream = CUstream_st*;

constexpr int gpus = 2, notReady = 600, crash = 700;
constexpr size_t MiB = 1 << 20, capacity = 1024 * MiB;

struct Mapping {
  size_t size;
  int gpu;
  std::set<int> readers;
};

struct Machine {
  std::recursive_mutex mutex;
  std::vector<Stream> streams;  // the default ones first
  std::map<uintptr_t, Mapping> mappings;
  size_t used[gpus] = {};
  bool opened[gpus] = {}, crashed[gpus] = {};
  int runtimeEvents = 0, peerCopies = 0, plainCopies = 0;
  std::set<std::pair<int, int>> peers;
  std::vector<std::pair<const void*, void*>> copies;  // from, to
  std::set<void*> fromCudaMalloc, legacyImports;
  std::multiset<uintptr_t> registered;  // with NCCL
  bool multicast = false;
  int ncclVersion = 23203;
  std::atomic<bool> hung{false};  // A wait for the device does not return meanwhile.
  std::atomic<bool> initStalls{false}, initCalled{false};
};

Machine& machine();
int& currentGpu();   // the thread's, in the runtime
int& captureMode();  // likewise

// For tests.

Stream newStream(int gpu);
Stream newExternalStream(int gpu);
void reuseHandle(Stream destroyed);  // for a new stream, while the old one's work goes on
void addNode(Stream stream);
void waitInCapture(Stream stream, Stream other);
void launch(Stream stream, const void* address);
void finish(Stream stream);
void capture(Stream stream, Stream joined = nullptr);
void endCapture(Stream origin);
const Mapping* mappingOf(const void* address);

// For the driver and the runtime.

void demand(bool rule, const char* breach);
Stream resolve(Stream stream, int gpu);
int record(CUevent_st* event, Stream stream);
int query(CUevent_st* event);
void mayWait();
void synchronize(int gpu);

}  // namespace fake

#define LOCKED std::lock_guard locked(fake::machine().mutex)
