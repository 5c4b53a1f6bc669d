// segalloc as PyTorch's allocator. Exceptions are thrown here, after Go has returned.
//
// The interface changes between versions of PyTorch. A method that is not marked as an override is one in some of them.
#pragma once

#include <torch/csrc/api/include/torch/version.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <utility>

#include "checkpoint.h"
#include "flag.h"
#include "history.h"
#include "holds.h"
#include "joins.h"
#include "library.h"
#include "nccl/launches.h"
#include "scopes.h"
#include "sharing.h"
#include "snapshot.h"
#include "trackers.h"
#include "uncached.h"

namespace segalloc_torch {

class Allocator final : public torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator, nccl::Memory {
  using Observer = c10::cuda::CUDACachingAllocator::OutOfMemoryObserver;
  using State = c10::cuda::CUDACachingAllocator::AllocatorState;

 public:
  // It is never destroyed: tensors are freed until the process has gone.
  static inline Allocator* installed = nullptr;

  Library library;
  History history{library};
  Joins joins{library};
  nccl::Launches launches{library, *this};

  Allocator(std::string path, std::string settings)
      : CUDAPluggableAllocator(nullptr, nullptr), library(std::move(path), std::move(settings)) {}

  std::string name() override { return "segalloc"; }

  // ---- Blocks ----

  c10::DataPtr allocate(size_t size) override {
    auto device = c10::cuda::current_device();
    if (size == 0) return wrap(nullptr, device);
    auto stream = c10::cuda::getCurrentCUDAStream(device);
    keep(device, stream);
    return wrap(allocateBlock(size, device, stream.stream()), device);
  }

  void* raw_alloc(size_t size) override { return allocate(size).release_context(); }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    return size ? allocateBlock(size, c10::cuda::current_device(), stream) : nullptr;
  }

  c10::DataPtr allocateWithAddress(size_t size, void* address) {
    auto device = c10::cuda::current_device();
    auto stream = c10::cuda::getCurrentCUDAStream(device);
    keep(device, stream);
    History::Call call(history, History::Level::STATE);
    auto pool = scopes_.notice(device, stream.stream());
    library.check(library->pool_alloc_at(library.open(device), pool, address, size, stream.stream()));
    return wrap(address, device);
  }

  c10::DeleterFnPtr raw_deleter() const override { return destroy; }

  // Its caller may be mistaken, as a tensor cannot be.
  void raw_delete(void* block) override {
    if (!block || Library::forked()) return;
    auto found = library.find(block);
    TORCH_CHECK((found && found->start == block) || uncached_.has(block), "invalid device pointer: ", block);
    freeBlock(block);
  }

  void recordStream(const c10::DataPtr& block, c10::cuda::CUDAStream stream) override {
    if (!block.get() || block.get_deleter() != raw_deleter()) return;  // another library's memory
    auto device = block.device().index();
    auto allocator = library.open(device);
    if (uncached_.has(block.get())) return;
    if (stream.device_index() != device) return holds_.add(block.get(), stream);
    keep(device, stream);
    scopes_.notice(device, stream.stream());
    if (!joins.trackUse(block.get(), stream)) library.check(library->record_stream(allocator, block.get(), stream.stream()));
  }

  // A block that spans pages has no one allocation under it, so it stands for itself.
  void* getBaseAllocation(void* address, size_t* size) override {
    auto block = library.find(address);
    TORCH_CHECK(block, "invalid device pointer: ", address);
    auto segment = *library.segmentAt(block->device, block->start);
    bool spans = block->start + block->size > segment.start + segment.size;
    if (size) *size = spans ? block->size : segment.size;
    return spans ? block->start : segment.start;
  }

  void enable(bool on) override { uncached_.enable(!on); }
  bool isEnabled() const override { return !uncached_.enabled(); }

  // A MemPool's destructor passes its id, and leaves the other pools' caches alone.
  void emptyCache(c10::MempoolId_t pool) override {
    if (Library::forked() || library.allOpen().empty()) return;
    History::Call call(history, History::Level::ALL);
    if (pool != c10::MempoolId_t{0, 0}) {
      pools_.collect(pool);
      return;
    }
    collect();
    for (auto allocator : library.allOpen()) library.warn(library->empty_cache(allocator));
  }

  void closeStream(c10::DeviceIndex device, cudaStream_t stream) {
    auto allocator = library.ifOpen(device);
    if (library.allOpen().empty()) return;
    holds_.forget(stream);
    noticeFailedCaptures();
    if (allocator) library.check(library->stream_close(*allocator, stream));
  }

  // ---- Limits and statistics ----

  double getMemoryFraction(c10::DeviceIndex device) override { return library.settings().fraction(device); }

  // The lower of it and the limit setting applies.
  void setMemoryFraction(double fraction, c10::DeviceIndex device) override {
    TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction ", fraction, ": it must be from 0 to 1");
    library.open(device);
    library.configure([&](Settings& settings) { settings.fractions[device] = fraction; });
  }

  // cuDNN's benchmark asks how large a workspace could be, and tries smaller ones if that fails.
  void cacheInfo(c10::DeviceIndex device, size_t* largest) override {
    auto [free, total] = freeAndTotal(device);
    auto now = stats(device);
    auto most = std::min(static_cast<int64_t>(free) + now.reserved_bytes.all.current,
                         static_cast<int64_t>(getMemoryFraction(device) * static_cast<double>(total)));
    *largest = std::max<int64_t>(most - now.active_bytes.all.current, 0);
  }

  segalloc_stats stats(c10::DeviceIndex device) {
    segalloc_stats all{};
    if (auto allocator = library.ifOpen(device)) library.check(library->get_stats(*allocator, &all, sizeof all));
    return all;
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override { return convert(stats(device)); }

  void resetPeakStats(c10::DeviceIndex device) override {
    if (auto allocator = library.ifOpen(device)) library.check(library->reset_peak_stats(*allocator));
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    if (auto allocator = library.ifOpen(device)) library.check(library->reset_accumulated_stats(*allocator));
  }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 10
  std::vector<c10::cuda::CUDACachingAllocator::StreamSegmentSize> getExpandableSegmentSizes(c10::DeviceIndex device) override {
    std::vector<c10::cuda::CUDACachingAllocator::StreamSegmentSize> runs;
    for (auto& segment : snapshot({0, 0}, false).segments) {
      if (segment.device != device || !segment.is_expandable) continue;
      runs.emplace_back(static_cast<cudaStream_t>(segment.stream), false, segment.total_size);
    }
    return runs;
  }
#endif

  // ---- Private pools ----

  void beginAllocateToPool(c10::DeviceIndex device, c10::MempoolId_t pool, StreamFilter filter) override {
    auto stream = c10::cuda::getCurrentCUDAStream(device);
    keep(device, stream);
    scopes_.begin({device, pool}, stream.stream(), std::move(filter));
  }

  void endAllocateToPool(c10::DeviceIndex device, c10::MempoolId_t pool) override {
    if (Library::forked()) return;
    joins.freeEnded();
    scopes_.end({device, pool});
  }

  void noticeFailedCaptures() {
    Library::refuseIfForked();
    joins.freeEnded();
    scopes_.noticeFailures();
  }

  void releasePool(c10::DeviceIndex device, c10::MempoolId_t pool) override {
    if (!Library::forked()) pools_.release({device, pool});
  }

  void createOrIncrefPool(c10::DeviceIndex device, c10::MempoolId_t pool, std::shared_ptr<CUDAAllocator> source) {
    library.open(device);
    pools_.useAsMemPool({device, pool}, std::move(source));
  }

  void createOrIncrefPool(c10::DeviceIndex device, c10::MempoolId_t pool, CUDAAllocator* source) {
    createOrIncrefPool(device, pool, source ? std::shared_ptr<CUDAAllocator>(source, [](auto*) {}) : nullptr);
  }

  int getPoolUseCount(c10::DeviceIndex device, c10::MempoolId_t pool) override {
    return Library::forked() ? 1 : pools_.users({device, pool});  // Older destructors assert that it is 1.
  }

  // Only a MemPool's destructor passes false, and the pool then closes.
  void setUseOnOOM(c10::DeviceIndex device, c10::MempoolId_t pool, bool useOnOOM) {
    if (useOnOOM) pools_.addFlag({device, pool}, SEGALLOC_POOL_USE_ON_OOM);
  }

  void setUseOnOOM(c10::DeviceIndex device, c10::MempoolId_t pool) { setUseOnOOM(device, pool, true); }

  void setNoSplit(c10::DeviceIndex device, c10::MempoolId_t pool) { pools_.addFlag({device, pool}, SEGALLOC_POOL_NO_SPLIT); }

  bool checkPoolLiveAllocations(c10::DeviceIndex device, c10::MempoolId_t pool, const std::unordered_set<void*>& expected) override {
    Checkpoint now(library, {device, pool}, pools_.open({device, pool}));
    return now.blocks.size() == expected.size() && std::ranges::all_of(expected, [&](void* block) { return now.blocks.contains(block); });
  }

  std::shared_ptr<State> getCheckpointState(c10::DeviceIndex device, c10::MempoolId_t pool) override {
    return std::make_shared<Checkpoint>(library, PoolKey{device, pool}, pools_.open({device, pool}));
  }

  c10::cuda::CUDACachingAllocator::CheckpointDelta setCheckpointPoolState(c10::DeviceIndex device, std::shared_ptr<State> state) override {
    auto checkpoint = std::dynamic_pointer_cast<Checkpoint>(state);
    TORCH_CHECK(checkpoint && checkpoint->key.first == device, "this is not a checkpoint of segalloc's on GPU ", int{device});
    TORCH_CHECK(pools_.open(checkpoint->key).id == checkpoint->pool.id, "the pool of this checkpoint has gone");
    History::Call call(history, History::Level::STATE);
    c10::cuda::CUDACachingAllocator::CheckpointDelta delta;
    delta.ptrs_freed = checkpoint->restore(library, destroy);
    for (auto& [address, block] : checkpoint->blocks) delta.dataptrs_allocd.push_back(wrap(address, device));
    return delta;
  }

  // ---- Snapshots and listeners ----

  SnapshotInfo snapshot(c10::MempoolId_t pool, bool withEvents) {
    Library::refuseIfForked();
    return takeSnapshot(library, history, pool, withEvents);
  }

  SnapshotInfo snapshot(c10::MempoolId_t pool) { return snapshot(pool, true); }

  void recordHistory(bool enabled, History::Recorder recorder, size_t events, History::Level level, bool clear,
                     const std::vector<std::string>& skipped) {
    history.record(enabled, recorder, events, level, clear, skipped);
  }

  void recordHistory(bool enabled, History::Recorder recorder, size_t events, History::Level level, bool clear) {
    history.record(enabled, recorder, events, level, clear, {});
  }

  bool isHistoryEnabled() override { return history.enabled(); }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& entries) override {
    if (!Library::forked() && history.enabled()) history.annotate(c10::cuda::current_device(), entries);
  }

  void pushCompileContext(std::string& region) override { History::compiledRegions.push_back(region); }

  void popCompileContext() override {
    if (!History::compiledRegions.empty()) History::compiledRegions.pop_back();
  }

  bool supportsUserMetadata() { return true; }
  void setUserMetadata(const std::string& metadata) { History::metadata = metadata; }
  std::string getUserMetadata() { return History::metadata; }

  void attachOutOfMemoryObserver(Observer observer) override { observers_.add(std::move(observer)); }

  void attachAllocatorTraceTracker(Trackers::Tracker tracker) override { trackers_.attach(std::move(tracker)); }

  // ---- Other processes and other GPUs ----

  c10::cuda::CUDACachingAllocator::ShareableHandle shareIpcHandle(void* address) override { return sharing_.share(address); }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override { return sharing_.open(handle); }

  void enablePeerAccess(c10::DeviceIndex device, c10::DeviceIndex owner) override {
    auto allocator = library.open(owner);
    CUDAPluggableAllocator::enablePeerAccess(device, owner);
    library.check(library->allow_peer(allocator, device));
  }

  // Without peer access, a plain copy cannot reach another GPU's virtual-memory mappings.
  cudaError_t memcpyAsync(void* dst, int dstDevice, const void* src, int srcDevice, size_t count, cudaStream_t stream,
                          bool peers) override {
    if (peers || dstDevice == srcDevice) return cudaMemcpyAsync(dst, src, count, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(dst, dstDevice, src, srcDevice, count, stream);
  }

 private:
  c10::DataPtr allocateStage(size_t size, c10::DeviceIndex device, cudaStream_t stream) override {
    return wrap(allocateInPool({}, size, device, stream), device);
  }

  void noticeStream(c10::DeviceIndex device, cudaStream_t stream) override { scopes_.notice(device, stream); }

  void collectGraphs() override { pools_.collect(); }

  // PyTorch never destroys its own streams, and announces its captures, which spares the allocator
  // its driver calls for each block.
  void keep(c10::DeviceIndex device, c10::cuda::CUDAStream stream) {
    if (stream.id() != 0 && !isExternal(stream)) keepHandle(device, stream.stream());
  }

  // Each thread remembers the streams that it has kept.
  [[gnu::noinline]] void keepHandle(c10::DeviceIndex device, cudaStream_t handle) {
    thread_local std::array<cudaStream_t, 61> kept{};  // by the handle's remainder
    auto& slot = kept[reinterpret_cast<uintptr_t>(handle) % kept.size()];
    if (slot == handle) return;
    auto allocator = library.open(device);
    library.check(library->stream_keep(allocator, handle));
    slot = handle;
  }

  static c10::DataPtr wrap(void* block, c10::DeviceIndex device) {
    return {block, block, destroy, c10::Device(c10::DeviceType::CUDA, device)};
  }

  void* allocateBlock(size_t size, c10::DeviceIndex device, cudaStream_t stream) {
    auto allocator = library.open(device);
    if (Flag::anySet()) [[unlikely]] return allocateSlowPath(size, device, stream);
    return callAlloc(allocator, {}, size, device, stream);
  }

  [[gnu::noinline]] void* allocateSlowPath(size_t size, c10::DeviceIndex device, cudaStream_t stream) {
    if (uncached_.enabled()) return uncached_.allocateBlock(size);
    auto pool = scopes_.notice(device, stream);
    holds_.notice(stream);
    holds_.poll();
    joins.freeJoined(stream);
    if (size > largestSmallBlock) sharing_.freeReturned();
    void* block = pool.id ? allocateInPrivatePool(pool, size, device, stream) : allocateInPool(pool, size, device, stream);
    joins.follow(block, stream);
    return block;
  }

  // If a tracker has failed, a MemPool's new segment may lack the window that the other ranks have made. So that raises, as in PyTorch.
  void* allocateInPrivatePool(segalloc_pool pool, size_t size, c10::DeviceIndex device, cudaStream_t stream) {
    Trackers::takeFailure();
    auto block = wrap(allocateInPool(pool, size, device, stream), device);
    if (auto failure = Trackers::takeFailure(); failure && pools_.isMemPool(pool)) std::rethrow_exception(failure);
    return block.release_context();
  }

  void* allocateInPool(segalloc_pool pool, size_t size, c10::DeviceIndex device, cudaStream_t stream) {
    History::Call call(history, History::Level::STATE);
    return callAlloc(library.open(device), pool, size, device, stream);
  }

  void* callAlloc(segalloc_allocator allocator, segalloc_pool pool, size_t size, c10::DeviceIndex device, cudaStream_t stream) {
    void* block = nullptr;
    auto status = library->pool_alloc(allocator, pool, size, stream, &block);
    if (status == SEGALLOC_OUT_OF_MEMORY) [[unlikely]] block = collectAndRetry(pool, size, device, stream);
    else library.check(status);
    if (c10::memoryProfilingEnabled()) [[unlikely]] profile(block, static_cast<int64_t>(size), device);
    return block;
  }

  // Memory has run out, but the shim may hold some that is free.
  [[gnu::noinline]] void* collectAndRetry(segalloc_pool pool, size_t size, c10::DeviceIndex device, cudaStream_t stream) {
    std::string explanation = library->last_error();
    if (!collect()) failForMemory(size, device, explanation);
    void* block = nullptr;
    auto status = library->pool_alloc(library.open(device), pool, size, stream, &block);
    if (status == SEGALLOC_OUT_OF_MEMORY) failForMemory(size, device, library->last_error());
    library.check(status);
    return block;
  }

  // The message begins as PyTorch's does, since libraries that retry with a smaller batch look for those words.
  [[noreturn]] void failForMemory(size_t size, c10::DeviceIndex device, const std::string& explanation) {
    using c10::CachingAllocator::format_size;
    auto [free, total] = freeAndTotal(device);
    auto now = stats(device);
    c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(size), now.allocated_bytes.all.current, now.reserved_bytes.all.current,
                                     c10::Device(c10::DeviceType::CUDA, device));
    auto allowed = static_cast<size_t>(getMemoryFraction(device) * static_cast<double>(total));
    for (auto& observer : observers_.now()) (*observer)(device, size, allowed, free);
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CUDA out of memory. Tried to allocate ", size >> 60 ? "more than 1EB memory" : format_size(size), ". GPU ",
                             int{device}, " has a total capacity of ", format_size(total), ". segalloc: ", explanation));
  }

  // A forked child, such as a data loader's worker, still destroys the tensors that it has inherited.
  static void destroy(void* block) {
    if (block && !Library::forked()) installed->freeBlock(block);
  }

  void freeBlock(void* block) {
    if (Flag::anySet() || c10::memoryProfilingEnabled()) [[unlikely]] return freeSlowPath(block);
    library.warn(library->free_later(block));
  }

  [[gnu::noinline]] void freeSlowPath(void* block) {
    if (uncached_.freeBlock(block)) return;
    if (c10::memoryProfilingEnabled() || history.enabled()) return freeAndRecord(block);
    if (!defersFree(block)) library.warn(library->free_later(block));
  }

  // It frees at once, since a free that waits for the next call would be recorded with that call's stack.
  void freeAndRecord(void* block) {
    auto found = library.find(block);
    if (!found) return library.warn(library->free_later(block));
    History::Call call(history, History::Level::ALL);
    if (!defersFree(block)) library.warn(library->free(library.open(found->device), block));
    if (c10::memoryProfilingEnabled()) profile(block, -static_cast<int64_t>(found->size), found->device);
  }

  // Reports whether the shim itself keeps a block that is being freed, for a use that the allocator does not know of.
  bool defersFree(void* block) { return holds_.deferFree(block) || joins.deferFree(block); }

  // Waits for the memory that only the shim knows to be free, and reports whether there was any.
  bool collect() {
    noticeFailedCaptures();
    sharing_.collect();
    bool returned = sharing_.freeReturned();
    bool drained = holds_.drain();
    return pools_.collect() || returned || drained;
  }

  [[gnu::noinline]] void profile(void* block, int64_t change, c10::DeviceIndex device) {
    auto now = stats(device);
    c10::reportMemoryUsageToProfiler(block, change, now.allocated_bytes.all.current, now.reserved_bytes.all.current,
                                     c10::Device(c10::DeviceType::CUDA, device));
  }

  static std::pair<size_t, size_t> freeAndTotal(c10::DeviceIndex device) {
    c10::cuda::CUDAGuard guard(device);
    c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    std::pair<size_t, size_t> bytes;
    C10_CUDA_CHECK(cudaMemGetInfo(&bytes.first, &bytes.second));
    return bytes;
  }

  // To ask PyTorch for the blocks that receivers have returned takes too long to do it for each small block.
  static constexpr size_t largestSmallBlock = 1 << 20;

  Pools pools_{library};
  Scopes scopes_{library, pools_};
  Holds holds_{library};
  Sharing sharing_{library};
  Trackers trackers_{library, launches};
  Uncached uncached_{library};
  Listeners<Observer> observers_;
};

}  // namespace segalloc_torch
