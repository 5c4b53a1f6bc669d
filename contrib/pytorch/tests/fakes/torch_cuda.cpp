// What the shim needs of libc10_cuda and libtorch_cuda, which a PyTorch for the CPU lacks.
// It is for the oldest and the newest version that are tested. A stream's id is its handle, plus one if it is PyTorch's own.
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/api/include/torch/version.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include "gpu.h"

#define NEWEST (TORCH_VERSION_MINOR > 9)
#define MISSING \
  { TORCH_CHECK(false, "the fake does not support ", __func__); }

namespace c10 {
C10_DEFINE_REGISTRY(FreeCudaMemoryCallbacksRegistry, FreeMemoryCallback)
}

namespace c10::cuda {

static thread_local StreamId currentStreams[fake::gpus];

DeviceIndex device_count() noexcept { return fake::gpus; }
DeviceIndex current_device() { return fake::currentGpu(); }
DeviceIndex ExchangeDevice(DeviceIndex to) { return std::exchange(fake::currentGpu(), to); }
cudaError_t GetDevice(DeviceIndex* out) { return *out = fake::currentGpu(), cudaSuccess; }
cudaError_t SetDevice(DeviceIndex to, bool) { return ExchangeDevice(to), cudaSuccess; }
cudaError_t MaybeSetDevice(DeviceIndex to) { return SetDevice(to); }

CUDAStream getStreamFromExternal(cudaStream_t handle, DeviceIndex gpu) {
  return CUDAStream(Stream(Stream::UNSAFE, Device(kCUDA, gpu), reinterpret_cast<StreamId>(handle) + (handle && !handle->external)));
}

CUDAStream getCurrentCUDAStream(DeviceIndex gpu) {
  return getStreamFromExternal(reinterpret_cast<cudaStream_t>(currentStreams[gpu] & ~1), gpu);
}

CUDAStream getDefaultCUDAStream(DeviceIndex gpu) { return getStreamFromExternal(nullptr, gpu); }
void setCurrentCUDAStream(CUDAStream stream) { currentStreams[stream.device_index()] = stream.id(); }
cudaStream_t CUDAStream::stream() const { return reinterpret_cast<cudaStream_t>(id() & ~1); }
CUDAStream getStreamFromPool(bool, DeviceIndex) MISSING
CUDAStream getStreamFromPool(int, DeviceIndex) MISSING
void warn_or_error_on_sync() MISSING

#if NEWEST
bool CUDAStream::query() const MISSING
void CUDAStream::synchronize() const MISSING
CUDAErrorLogCapture::CUDAErrorLogCapture() noexcept {}
void c10_cuda_check_implementation(int32_t error, const char*, const char*, uint32_t, bool, CUDAErrorLogCapture*) {
#else
void c10_cuda_check_implementation(int32_t error, const char*, const char*, int, bool) {
#endif
  TORCH_CHECK(error == cudaSuccess, "CUDA error ", error);
}

}  // namespace c10::cuda

namespace torch::cuda::CUDAPluggableAllocator {

using namespace c10::cuda::CUDACachingAllocator;
using Base = CUDAPluggableAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;

Base::CUDAPluggableAllocator(std::function<void*(size_t, int, cudaStream_t)> take,
                             std::function<void(void*, size_t, int, cudaStream_t)> give)
    : alloc_fn_(take), free_fn_(give) {}

void Base::init(int) { initialized_ = true; }
bool Base::initialized() { return initialized_; }
std::string Base::name() { return "native"; }
void Base::enablePeerAccess(DeviceIndex gpu, DeviceIndex owner) { fake::machine().peers.insert({gpu, owner}); }
void changeCurrentAllocator(const std::shared_ptr<CUDAAllocator>& next) { allocator = next.get(); }

c10::DataPtr Base::allocate(size_t) MISSING
void* Base::raw_alloc(size_t) MISSING
void* Base::raw_alloc_with_stream(size_t, cudaStream_t) MISSING
void Base::raw_delete(void*) MISSING
c10::DeleterFnPtr Base::raw_deleter() const MISSING
double Base::getMemoryFraction(DeviceIndex) MISSING
void Base::setMemoryFraction(double, DeviceIndex) MISSING
void Base::emptyCache(MempoolId_t) MISSING
void Base::cacheInfo(DeviceIndex, size_t*) MISSING
void* Base::getBaseAllocation(void*, size_t*) MISSING
void Base::recordStream(const c10::DataPtr&, c10::cuda::CUDAStream) MISSING
c10::CachingDeviceAllocator::DeviceStats Base::getDeviceStats(DeviceIndex) MISSING
void Base::resetAccumulatedStats(DeviceIndex) MISSING
void Base::resetPeakStats(DeviceIndex) MISSING
void Base::beginAllocateToPool(DeviceIndex, MempoolId_t, std::function<bool(cudaStream_t)>) MISSING
void Base::endAllocateToPool(DeviceIndex, MempoolId_t) MISSING
void Base::releasePool(DeviceIndex, MempoolId_t) MISSING
std::shared_ptr<void> Base::getIpcDevPtr(std::string) MISSING
ShareableHandle Base::shareIpcHandle(void*) MISSING
void Base::attachOutOfMemoryObserver(OutOfMemoryObserver) MISSING
void Base::attachAllocatorTraceTracker(AllocatorTraceTracker) MISSING
std::shared_ptr<AllocatorState> Base::getCheckpointState(DeviceIndex, MempoolId_t) MISSING
CheckpointDelta Base::setCheckpointPoolState(DeviceIndex, std::shared_ptr<AllocatorState>) MISSING
cudaError_t Base::memcpyAsync(void*, int, const void*, int, size_t, cudaStream_t, bool) MISSING
void Base::copy_data(void*, const void*, size_t) const MISSING

#if NEWEST
SnapshotInfo Base::snapshot(MempoolId_t, bool) MISSING
void Base::recordHistory(bool, CreateContextFn, size_t, RecordContext, bool, const std::vector<std::string>&) MISSING
void Base::attachOomRejectionObserver(OomRejectionObserver) MISSING
std::vector<StreamSegmentSize> Base::getExpandableSegmentSizes(DeviceIndex) MISSING
#else
SnapshotInfo Base::snapshot(MempoolId_t) MISSING
void Base::recordHistory(bool, CreateContextFn, size_t, RecordContext, bool) MISSING
#endif

}  // namespace torch::cuda::CUDAPluggableAllocator

// It stands for PyTorch's own allocator.
std::atomic<c10::cuda::CUDACachingAllocator::CUDAAllocator*> c10::cuda::CUDACachingAllocator::allocator{
    new torch::cuda::CUDAPluggableAllocator::Base(nullptr, nullptr)};
