// The shim is tested through PyTorch's allocator interface, with the real libc10 and libsegalloc.so, on fake GPUs.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/csrc/api/include/torch/version.h>

#include <functional>
#include <string>
#include <thread>

#include "../fakes/gpu.h"

extern "C" {
const char* segalloc_torch_install(const char* path, const char* settings);
const char* segalloc_torch_tune(const char* tuning, int reusesInCaptures);
const char* segalloc_torch_notice_failed_captures();
const char* segalloc_torch_counters(int device, int64_t* reclaims, int64_t* handovers);
const char* segalloc_torch_record_history(size_t events);
const char* segalloc_torch_dump(int currentDevice, const char* path);
const char* segalloc_torch_close_stream(int device, void* stream);
}

using fake::machine;
using fake::MiB;
using fake::Stream;
using Block = c10::DataPtr;
using Body = std::function<void()>;

// Each test has a process of its own.
#define TEST(name)                                          \
  static void name();                                       \
  static const bool name##_enrolled = enrol(#name, name);   \
  static void name()

#define EXPECT(...) expect(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)
#define EXPECT_HAS(text, part) expectHas(text, part, __FILE__, __LINE__)
#define EXPECT_RAISES(call, part) EXPECT_HAS(errorOf<c10::Error>([&] { call; }), part)

bool enrol(const char* name, Body test);
void expect(bool holds, const std::string& what, const char* file, int line);
void expectHas(const std::string& text, const std::string& part, const char* file, int line);

template <typename Error>
std::string errorOf(Body body) {
  try {
    body();
  } catch (const Error& e) {
    return e.what_without_backtrace();
  }
  return "no error";
}

bool passesInAChild(Body body);
inline void onAnotherThread(Body body) { std::thread(body).join(); }

const char* libraryPath();
void install(const std::string& settings = "");
std::string takeWarnings();  // those left at the end fail the test
std::string snapshot();      // as JSON
c10::WarningHandler* warningHandler();  // for another thread, since each has its own

inline auto& allocator() { return *c10::cuda::CUDACachingAllocator::get(); }
inline Stream standard(int gpu) { return machine().streams[gpu]; }
c10::cuda::CUDAStream wrap(Stream stream);

// It makes the stream and its GPU the current ones.
Block allocate(size_t size, Stream stream = standard(0));

using Pool = c10::MempoolId_t;

// These make the calls of PyTorch's CUDAGraph, in its order.
void announceCapture(Stream stream, Pool pool);
Stream beginCapture(Pool pool, Stream stream = fake::newStream(0));
void endCapture(Pool pool, Stream stream);

// It makes the calls of PyTorch's MemPool and use_mem_pool, on GPU 0.
struct MemPool {
  const Pool id;

  explicit MemPool(Pool id, c10::cuda::CUDACachingAllocator::CUDAAllocator* source = nullptr);
  ~MemPool();
  Block allocate(size_t size, Stream stream = standard(0));
};

// Has a function make its allocations in a pool of GPU 0, as long as it makes them on this thread.
void inPool(Pool pool, Body body);

// An allocator for a MemPool, which calls cudaMalloc.
c10::cuda::CUDACachingAllocator::CUDAAllocator* cudaMallocSource();

inline size_t allocated(int gpu = 0) { return allocator().getDeviceStats(gpu).allocated_bytes[0].current; }
inline size_t reserved(int gpu = 0) { return allocator().getDeviceStats(gpu).reserved_bytes[0].current; }
