// A fake libcuda, libcublas and libcublasLt with two GPUs, whose memory is the host's.
//
// Copies are real and happen at once, so one to memory that is not mapped crashes the test. So does a destroyed stream.
// Kernels and graphs are counted, and compute nothing.
#define _GNU_SOURCE
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE ((size_t)2 << 20)
#define CAPACITY ((size_t)16 << 30)
#define NEW(type, ...) memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type))
#define GIVE(out, ...) return *(out) = (__VA_ARGS__), 0
#define SUCCEEDS(name) int name() { return 0; }
#define UNSUPPORTED(name) int name() { return 801; }
#define MAKES(name) int name(void **out) { GIVE(out, (void *)++serials); }

enum { INVALID_CONTEXT = 201, CAPTURE_UNSUPPORTED = 900 };

// Tests read these.
_Atomic uint64_t fake_own_allocations, fake_graph_launches, fake_streams_created;

static _Atomic uint64_t serials, captures;

// Devices and contexts. A context is its GPU's number and one.

static __thread uintptr_t contexts[16];
static __thread int depth;

SUCCEEDS(cuInit)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
int cuDriverGetVersion(int *out) { GIVE(out, 13000); }
int cuGetErrorName(int code, const char **out) { GIVE(out, code == 2 ? "CUDA_ERROR_OUT_OF_MEMORY" : "FAKE_ERROR"); }
int cuGetErrorString(int code, const char **out) { GIVE(out, "the driver's words"); }
int cuDeviceGetCount(int *out) { GIVE(out, 2); }
int cuDeviceGet(int *out, int ordinal) { GIVE(out, ordinal); }
int cuDeviceGetName(char *out, int size, int gpu) { return strncpy(out, "Fake GPU", size), 0; }
int cuDeviceGetUuid(char *out, int gpu) { GIVE(out, gpu + 1); }
int cuDeviceTotalMem_v2(size_t *out, int gpu) { GIVE(out, CAPACITY); }
int cuDeviceCanAccessPeer(int *out, int from, int to) { GIVE(out, 1); }
int cuDevicePrimaryCtxRetain(uintptr_t *out, int gpu) { GIVE(out, gpu + 1); }
int cuCtxSetCurrent(uintptr_t context) { GIVE(&contexts[depth], context); }
int cuCtxPushCurrent_v2(uintptr_t context) { GIVE(&contexts[++depth], context); }
int cuCtxPopCurrent_v2(uintptr_t *unused) { GIVE(&depth, depth - 1); }
int cuCtxGetCurrent(uintptr_t *out) { GIVE(out, contexts[depth]); }
int cuCtxGetDevice(int *out) { return *out = contexts[depth] - 1, contexts[depth] ? 0 : INVALID_CONTEXT; }
int cuCtxSynchronize(void) { return captures ? CAPTURE_UNSUPPORTED : 0; }

int cuDeviceGetAttribute(int *out, int attribute, int gpu) {
	switch (attribute) {
	case 1: GIVE(out, 1024);   // threads in a block
	case 10: GIVE(out, 32);    // threads in a warp
	case 16: GIVE(out, 132);   // multiprocessors
	case 75: GIVE(out, 9);     // compute capability
	case 102: case 115: GIVE(out, 1); // virtual memory, and pools
	default: GIVE(out, 0);
	}
}

// Memory. A physical allocation is a file.

int cuMemGetInfo_v2(size_t *left, size_t *total) { GIVE(left, *total = CAPACITY); }
int cuMemGetAllocationGranularity(size_t *out) { GIVE(out, PAGE); }
int cuMemCreate(uint64_t *out, size_t size) { return ftruncate(*out = memfd_create("gpu", 0), size); }
int cuMemRelease(uint64_t file) { return close(file); }
int cuMemAddressFree(void *p, size_t size) { return munmap(p, size); }
int cuMemUnmap(void *p, size_t size) { return mmap(p, size, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != p; }
int cuMemMap(void *p, size_t size, size_t offset, uint64_t file) { return mmap(p, size, PROT_NONE, MAP_FIXED | MAP_SHARED, file, 0) != p; }
int cuMemSetAccess(void *p, size_t size) { return mprotect(p, size, PROT_READ | PROT_WRITE); }

int cuMemAddressReserve(uintptr_t *out, size_t size) {
	void *p = mmap(NULL, size + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	return *out = ((uintptr_t)p + PAGE) / PAGE * PAGE, p == MAP_FAILED ? 2 : 0;
}

// The driver's own allocators. A free of any other address aborts.
int cuMemAlloc_v2(void **out, size_t size) { fake_own_allocations++; GIVE(out, calloc(1, size)); }
int cuMemAllocAsync(void **out, size_t size) { return cuMemAlloc_v2(out, size); }
int cuMemAllocFromPoolAsync(void **out, size_t size) { return cuMemAlloc_v2(out, size); }
int cuMemFree_v2(void *p) { return free(p), 0; }
int cuMemFreeAsync(void *p) { return free(p), 0; }
int cuMemHostAlloc(void **out, size_t size) { GIVE(out, calloc(1, size)); }
int cuMemFreeHost(void *p) { return free(p), 0; }
int cuMemPoolGetAttribute(void *pool, int attribute, uint64_t *out) { GIVE(out, 0); }
MAKES(cuDeviceGetDefaultMemPool)
SUCCEEDS(cuMemPoolSetAttribute)
SUCCEEDS(cuMemPoolTrimTo)

// Streams and captures. A graph and its executables count their references to the graph's user object.

typedef struct graph {
	uint64_t capture;
	_Atomic int references;
	struct object { void (*destroy)(void *); void *argument; } *object;
} graph;
typedef struct stream { uint64_t serial; uintptr_t context; graph *capture; bool destroyed; } stream;
typedef struct event { graph *capture; } event;
typedef struct executable { graph *of; } executable;

static graph *capture_of(stream *s) {
	if (s && s->destroyed) abort();
	return s && s->capture && s->capture->capture ? s->capture : NULL;
}

int cuStreamCreate(stream **out) { fake_streams_created++; GIVE(out, NEW(stream, ++serials, contexts[depth])); }
int cuStreamDestroy_v2(stream *s) { capture_of(s); GIVE(&s->destroyed, true); }
int cuStreamGetCtx(stream *s, uintptr_t *out) { capture_of(s); GIVE(out, s->context); }
int cuStreamGetId(stream *s, uint64_t *out) { return *out = s->serial, capture_of(s) ? CAPTURE_UNSUPPORTED : 0; }
int cuStreamQuery(stream *s) { return capture_of(s) ? CAPTURE_UNSUPPORTED : 0; }
int cuStreamSynchronize(stream *s) { return cuStreamQuery(s); }
int cuStreamIsCapturing(stream *s, int *out) { GIVE(out, capture_of(s) != NULL); }
int cuStreamBeginCapture_v2(stream *s) { captures++; GIVE(&s->capture, NEW(graph, ++serials, 1)); }
int cuStreamEndCapture(stream *s, graph **out) { captures--; s->capture->capture = 0; GIVE(out, s->capture); }

int cuStreamGetCaptureInfo_v2(stream *s, int *status, uint64_t *id, graph **out) {
	*out = capture_of(s), *id = *out ? (*out)->capture : 0;
	GIVE(status, *out != NULL);
}

int cuStreamWaitEvent(stream *s, event *e) {
	if (e->capture && !capture_of(s)) s->capture = e->capture;
	return 0;
}

int cuEventCreate(event **out) { GIVE(out, NEW(event, NULL)); }
int cuEventRecord(event *e, stream *s) { GIVE(&e->capture, capture_of(s)); }
int cuEventQuery(event *e) { return e->capture ? abort(), 1 : 0; }
int cuEventDestroy_v2(event *e) { return free(e), 0; }
SUCCEEDS(cuEventSynchronize)

int cuUserObjectCreate(struct object **out, void *argument, void (*destroy)(void *)) { GIVE(out, NEW(struct object, destroy, argument)); }
int cuGraphRetainUserObject(graph *g, struct object *o) { GIVE(&g->object, o); }
int cuGraphInstantiateWithFlags(executable **out, graph *g) { g->references++; GIVE(out, NEW(executable, g)); }
int cuGraphLaunch(void) { fake_graph_launches++; return 0; }

int cuGraphDestroy(graph *g) {
	if (--g->references == 0 && g->object) g->object->destroy(g->object->argument);
	return 0;
}

int cuGraphExecDestroy(executable *e) { return cuGraphDestroy(e->of); }
int cuGraphExecUpdate_v2(executable *e, graph *g, int *result) { cuGraphDestroy(e->of); g->references++; e->of = g; GIVE(result, 0); }

// Work

int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t n, stream *s) { if (!capture_of(s)) memmove(to, from, n); return 0; }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t n, stream *s) { return cuMemcpyDtoDAsync_v2(to, from, n, s); }
int cuMemsetD8Async(void *to, uint8_t value, size_t n, stream *s) { if (!capture_of(s)) memset(to, value, n); return 0; }

// A loss that no kernel has written is whatever the memory held. GoMLX's loop would stop unless it is finite.
int cuMemcpyDtoHAsync_v2(float *to, void *from, size_t n, stream *s) {
	memcpy(to, from, n);
	if (n == sizeof *to && !isfinite(*to)) *to = 0;
	return 0;
}

MAKES(cuModuleLoadData)
MAKES(cuModuleLoadDataEx)
MAKES(cuModuleGetFunction)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuLaunchKernel)

MAKES(cublasCreate_v2)
int cublasGetVersion_v2(void *handle, int *out) { GIVE(out, 130000); }
const char *cublasGetStatusName(void) { return "FAKE_ERROR"; }
const char *cublasGetStatusString(void) { return "fake error"; }
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasGemmEx)
SUCCEEDS(cublasGemmStridedBatchedEx)

UNSUPPORTED(cuEventElapsedTime)
UNSUPPORTED(cuLaunchHostFunc)
UNSUPPORTED(cuMemcpyDtoD_v2)
UNSUPPORTED(cuMemcpyDtoH_v2)
UNSUPPORTED(cuMemcpyHtoD_v2)
UNSUPPORTED(cuMemExportToShareableHandle)
UNSUPPORTED(cuMemImportFromShareableHandle)
UNSUPPORTED(cuMemsetD8_v2)
UNSUPPORTED(cuUserObjectRelease)
