// The calls of CUDA's runtime that the shim makes.
#include <cuda_runtime_api.h>

#include <cstring>
#include <utility>

#include "gpu.h"

using namespace fake;

const char* cudaGetErrorString(cudaError_t) { return "a fake error"; }
cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  *mode = static_cast<cudaStreamCaptureMode>(std::exchange(captureMode(), *mode));
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t*, const cudaGraphNode_t** nodes,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* count) {
  LOCKED;
  Stream stream = resolve(handle, currentGpu());
  *status = stream->invalidated ? cudaStreamCaptureStatusInvalidated
            : stream->capture   ? cudaStreamCaptureStatusActive
                                : cudaStreamCaptureStatusNone;
  if (*status == cudaStreamCaptureStatusActive) *id = stream->capture;
  if (nodes) *nodes = stream->latestNodes.data(), *count = stream->latestNodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphNodeGetDependencies(cudaGraphNode_t node, cudaGraphNode_t* out,
#if CUDART_VERSION >= 13000
                                         cudaGraphEdgeData*,
#endif
                                         size_t* count) {
  if (out) std::copy(node->dependencies.begin(), node->dependencies.end(), out);
  *count = node->dependencies.size();
  return cudaSuccess;
}

cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* out) {
  LOCKED;
  return *out = resolve(stream, currentGpu())->serial + 1, cudaSuccess;
}

cudaError_t cudaMalloc(void** out, size_t size) {
  static uintptr_t next = uintptr_t{1} << 46;
  LOCKED;
  if (size > capacity) return cudaErrorMemoryAllocation;
  *out = reinterpret_cast<void*>(next += capacity);
  machine().fromCudaMalloc.insert(*out);
  machine().mappings[next] = {size, currentGpu(), {}};
  return cudaSuccess;
}

cudaError_t cudaFree(void* start) {
  LOCKED;
  demand(!machine().registered.contains(reinterpret_cast<uintptr_t>(start)), "a free of registered memory");
  demand(machine().fromCudaMalloc.erase(start), "a free of memory that is not from cudaMalloc");
  machine().mappings.erase(reinterpret_cast<uintptr_t>(start));
  return cudaSuccess;
}

// A handle is the address, and an import maps nothing.
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* start) {
  LOCKED;
  *handle = {};
  std::memcpy(handle, &start, sizeof start);
  return machine().fromCudaMalloc.contains(start) ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaIpcOpenMemHandle(void** out, cudaIpcMemHandle_t handle, unsigned) {
  std::memcpy(out, &handle, sizeof *out);
  return machine().legacyImports.insert(*out).second ? cudaSuccess : cudaErrorAlreadyMapped;
}

cudaError_t cudaIpcCloseMemHandle(void* start) { return machine().legacyImports.erase(start) ? cudaSuccess : cudaErrorInvalidValue; }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  LOCKED;
  *free = capacity - machine().used[currentGpu()];
  *total = capacity;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t, cudaMemcpyKind, cudaStream_t) {
  LOCKED;
  machine().copies.emplace_back(src, dst);
  return machine().plainCopies++, cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* dst, int dstGpu, const void* src, int srcGpu, size_t, cudaStream_t) {
  demand(mappingOf(dst)->gpu == dstGpu && mappingOf(src)->gpu == srcGpu, "a copy that names the wrong GPUs");
  return machine().peerCopies++, cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  LOCKED;
  *event = new CUevent_st{currentGpu()};
  return machine().runtimeEvents++, cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  LOCKED;
  delete event;
  return machine().runtimeEvents--, cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  LOCKED;
  return static_cast<cudaError_t>(record(event, resolve(stream, currentGpu())));
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  LOCKED;
  return static_cast<cudaError_t>(query(event));
}

// PyTorch's headers name these, and nothing calls them.
cudaError_t cudaDeviceSynchronize() { return cudaErrorNotSupported; }
cudaError_t cudaEventElapsedTime(float*, cudaEvent_t, cudaEvent_t) { return cudaErrorNotSupported; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaErrorNotSupported; }
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus*) { return cudaErrorNotSupported; }
cudaError_t cudaStreamQuery(cudaStream_t) { return cudaErrorNotSupported; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaErrorNotSupported; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaErrorNotSupported; }
