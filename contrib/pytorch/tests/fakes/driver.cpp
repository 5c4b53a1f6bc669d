// The calls of libcuda that libsegalloc.so looks for. A context is its GPU's number and one.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <thread>
#include <utility>

#include "gpu.h"

using namespace fake;

namespace {

constexpr int outOfMemory = 2, unsupported = 801, virtualMemory = 102, descriptors = 103, multicast = 132;
constexpr size_t page = 2 * MiB;

struct Access {
  int kind, gpu, flags;
};

thread_local uintptr_t contexts[16];
thread_local int depth = 0;

int gpu() {
  demand(depth > 0, "a driver call with no context");
  return static_cast<int>(contexts[depth] - 1);
}

template <typename T, typename Value>
int give(T* out, Value value) {
  if (out) *out = value;
  return 0;
}

}  // namespace

extern "C" {

int cuInit(unsigned) {
  machine().initCalled = true;
  while (machine().initStalls) std::this_thread::yield();
  return 0;
}

int cuDriverGetVersion(int* out) { return give(out, 13000); }
int cuGetErrorName(int, const char** out) { return give(out, "FAKE_ERROR"); }
int cuDeviceGetCount(int* out) { return give(out, gpus); }
int cuDeviceGet(int* out, int ordinal) { return give(out, ordinal); }
int cuDeviceGetName(char* out, int, int) { return std::strcpy(out, "Fake GPU"), 0; }
int cuDeviceGetUuid(char* out, int gpu) { return give(out, static_cast<char>(gpu + 1)); }
int cuDeviceTotalMem_v2(size_t* out, int) { return give(out, capacity); }
int cuDeviceCanAccessPeer(int* out, int, int) { return give(out, 1); }
int cuDevicePrimaryCtxRetain(uintptr_t* out, int gpu) { return machine().opened[gpu] = true, give(out, gpu + 1); }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxPushCurrent_v2(uintptr_t context) { return give(&contexts[++depth], context); }
int cuCtxPopCurrent_v2(uintptr_t* out) { return give(out, contexts[depth--]); }
int cuCtxGetCurrent(uintptr_t* out) { return give(out, contexts[depth]); }
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, captureMode()), 0; }
int cuMemGetAllocationGranularity(size_t* out, void*, unsigned) { return give(out, page); }
int cuMemAddressFree(uintptr_t, size_t) { return 0; }
int cuCtxSynchronize() { return synchronize(gpu()), 0; }
int cuStreamCreate(Stream* out, unsigned) { return give(out, newStream(gpu())); }
int cuStreamDestroy_v2(Stream stream) { return give(&stream->destroyed, true); }

int cuDeviceGetAttribute(int* out, int attribute, int) {
  return give(out, attribute == virtualMemory || attribute == descriptors || (attribute == multicast && machine().multicast));
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
  LOCKED;
  *total = capacity;
  return give(free, capacity - machine().used[gpu()]);
}

// The handle of physical memory is its size.
int cuMemCreate(uint64_t* out, size_t size, void*, uint64_t) {
  LOCKED;
  if (size > capacity - machine().used[gpu()]) return outOfMemory;
  machine().used[gpu()] += size;
  return give(out, size);
}

int cuMemRelease(uint64_t size) {
  LOCKED;
  machine().used[gpu()] -= size;
  return 0;
}

// A descriptor is a file of the memory's size. An import counts as memory of its own.
int cuMemExportToShareableHandle(int* out, uint64_t size, int, uint64_t) {
  *out = memfd_create("fake GPU memory", 0);
  return ftruncate(*out, static_cast<off_t>(size));
}

int cuMemImportFromShareableHandle(uint64_t* out, uintptr_t file, int) {
  return cuMemCreate(out, lseek(static_cast<int>(file), 0, SEEK_END), nullptr, 0);
}

int cuMemAddressReserve(uintptr_t* out, size_t size, size_t, uintptr_t, uint64_t) {
  static std::atomic<uintptr_t> next{uintptr_t{1} << 44};
  return give(out, next.fetch_add(size + page));
}

int cuMemMap(uintptr_t start, size_t size, size_t, uint64_t, uint64_t) {
  LOCKED;
  return give(&machine().mappings[start], Mapping{size, gpu(), {}});
}

int cuMemUnmap(uintptr_t start, size_t) {
  LOCKED;
  demand(!machine().registered.contains(start), "an unmap of registered memory");
  machine().mappings.erase(start);
  for (auto stream : machine().streams) {
    for (size_t i = stream->done; i < stream->work.size(); i++) {
      demand(mappingOf(stream->work[i]), "an unmap under a kernel");
    }
  }
  return 0;
}

int cuMemSetAccess(uintptr_t start, size_t, const Access* list, size_t count) {
  LOCKED;
  for (size_t i = 0; i < count; i++) machine().mappings.at(start).readers.insert(list[i].gpu);
  return 0;
}

int cuStreamGetCtx(Stream stream, uintptr_t* out) {
  LOCKED;
  return give(out, resolve(stream, gpu())->gpu + 1);
}

int cuStreamIsCapturing(Stream stream, int* out) {
  LOCKED;
  return give(out, resolve(stream, gpu())->capture != 0);
}

// As with the real driver, only the default stream needs a current context, since any other knows its own.
int cuStreamGetCaptureInfo_v2(Stream stream, int* status, unsigned long long* id, void*, void*, void*) {
  LOCKED;
  give(id, resolve(stream, stream ? stream->gpu : gpu())->capture);
  return give(status, resolve(stream, stream ? stream->gpu : gpu())->capture != 0);
}

int cuStreamGetId(Stream stream, unsigned long long* out) {
  LOCKED;
  return give(out, resolve(stream, 0)->serial + 1);
}

int cuStreamQuery(Stream stream) {
  LOCKED;
  stream = resolve(stream, gpu());
  return stream->done < stream->work.size() ? notReady : 0;
}

int cuEventCreate(CUevent_st** out, unsigned) { return give(out, new CUevent_st{gpu()}); }
int cuEventDestroy_v2(CUevent_st* event) { return delete event, 0; }

int cuEventRecord(CUevent_st* event, Stream stream) {
  LOCKED;
  return record(event, resolve(stream, gpu()));
}

int cuEventQuery(CUevent_st* event) {
  LOCKED;
  return query(event);
}

#define UNUSED(name) \
  int name() { return unsupported; }
UNUSED(cuEventElapsedTime)
UNUSED(cuGraphDestroy)
UNUSED(cuGraphExecDestroy)
UNUSED(cuGraphLaunch)
UNUSED(cuLaunchHostFunc)
UNUSED(cuMemFreeHost)
UNUSED(cuMemHostAlloc)
UNUSED(cuMemcpyDtoDAsync_v2)
UNUSED(cuMemcpyDtoHAsync_v2)
UNUSED(cuMemcpyHtoDAsync_v2)
UNUSED(cuMemsetD8Async)
UNUSED(cuStreamBeginCapture_v2)
UNUSED(cuStreamEndCapture)
UNUSED(cuStreamSynchronize)
UNUSED(cuStreamWaitEvent)
}
