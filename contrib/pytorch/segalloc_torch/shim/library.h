// libsegalloc.so and its allocators, loaded and opened on first use.
//
// Go does not survive a fork. Since nothing is loaded before CUDA is used, a program
// may fork wherever it could with PyTorch's own allocator.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>
#include <dlfcn.h>
#include <pthread.h>
#include <segalloc.h>

#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <limits>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "settings.h"

namespace segalloc_torch {

struct Calls {
  void* handle;

  void* find(const char* name) const {
    void* symbol = dlsym(handle, name);
    TORCH_CHECK(symbol, "libsegalloc.so has no ", name, ": install segalloc_torch again");
    return symbol;
  }

#define SEGALLOC_CALL(name) \
  decltype(&segalloc_##name) name = reinterpret_cast<decltype(&segalloc_##name)>(find("segalloc_" #name))
  SEGALLOC_CALL(last_error);
  SEGALLOC_CALL(open);
  SEGALLOC_CALL(configure);
  SEGALLOC_CALL(get_timeout);
  SEGALLOC_CALL(synchronize);
  SEGALLOC_CALL(allow_peer);
  SEGALLOC_CALL(stream_keep);
  SEGALLOC_CALL(stream_close);
  SEGALLOC_CALL(free);
  SEGALLOC_CALL(free_later);
  SEGALLOC_CALL(lookup);
  SEGALLOC_CALL(record_stream);
  SEGALLOC_CALL(empty_cache);
  SEGALLOC_CALL(pool_create);
  SEGALLOC_CALL(pool_alloc);
  SEGALLOC_CALL(pool_alloc_at);
  SEGALLOC_CALL(pool_close);
  SEGALLOC_CALL(find_segment);
  SEGALLOC_CALL(share);
  SEGALLOC_CALL(import);
  SEGALLOC_CALL(unimport);
  SEGALLOC_CALL(get_stats);
  SEGALLOC_CALL(reset_peak_stats);
  SEGALLOC_CALL(reset_accumulated_stats);
  SEGALLOC_CALL(record_history);
  SEGALLOC_CALL(dump);
  SEGALLOC_CALL(visit);
  SEGALLOC_CALL(subscribe);
  SEGALLOC_CALL(record_stacks);
  SEGALLOC_CALL(capture_begin_in);
  SEGALLOC_CALL(capture_include);
  SEGALLOC_CALL(capture_end);
  SEGALLOC_CALL(graph_close);
  SEGALLOC_CALL(nccl_attach);
  SEGALLOC_CALL(nccl_add_pool);
  SEGALLOC_CALL(nccl_remove_pool);
  SEGALLOC_CALL(nccl_get_async_error);
  SEGALLOC_CALL(nccl_lock);
  SEGALLOC_CALL(nccl_use);
  SEGALLOC_CALL(nccl_unlock);
  SEGALLOC_CALL(nccl_detach);
  SEGALLOC_CALL(nccl_abort);
#undef SEGALLOC_CALL
};

class Library {
 public:
  Library(std::string path, std::string settings) : path_(std::move(path)), settings_(std::move(settings)) {
    static const int once = pthread_atfork([] { earlyMutex_.lock(); }, [] { earlyMutex_.unlock(); }, [] {
      forked_ = begun_;
      earlyMutex_.unlock();
    });
    TORCH_CHECK(once == 0, "cannot register a handler for forks");
  }

  // Whether this process is a fork of one that had begun to load Go. Any lock may then be held for good.
  static bool forked() { return forked_; }

  static void refuseIfForked() {
    TORCH_CHECK(!forked_, "segalloc cannot be used in a forked subprocess: use the 'spawn' start method");
  }

  // The calls, for a caller that has an allocator.
  const Calls* operator->() const { return &*calls_; }

  // Throws the calling thread's last error, unless the status is SEGALLOC_OK.
  void check(segalloc_status status) const {
    TORCH_CHECK(status == SEGALLOC_OK, calls_->last_error());
  }

  // For calls whose failure loses nothing, or that destructors make.
  void warn(segalloc_status status) const {
    if (status != SEGALLOC_OK) [[unlikely]] warnOfLastError();
  }

  std::optional<segalloc_allocator> ifOpen(c10::DeviceIndex device) const {
    refuseIfForked();
    TORCH_CHECK(device >= 0, "invalid device ", int{device});
    if (uint64_t id = ids_[device].load(std::memory_order_acquire)) return segalloc_allocator{id};
    return std::nullopt;
  }

  // Opening makes a context, so it waits for the device's first use.
  segalloc_allocator open(c10::DeviceIndex device) {
    if (auto known = ifOpen(device)) return *known;
    return openAtFirstUse(device);
  }

  std::vector<segalloc_allocator> allOpen() const {
    refuseIfForked();
    std::vector<segalloc_allocator> all;
    for (const auto& slot : ids_) {
      if (uint64_t id = slot.load(std::memory_order_acquire)) all.push_back({id});
    }
    return all;
  }

  // Waits for all work on a device, and reports whether it has finished. It has not during a capture, or after the timeout.
  bool synchronize(c10::DeviceIndex device) {
    auto allocator = open(device);
    auto status = calls_->synchronize(allocator);
    if (status == SEGALLOC_ABORTED) return true;  // The work has finished, although a collective among it was aborted.
    if (status != SEGALLOC_INVALID) warn(status);
    return status == SEGALLOC_OK;
  }

  struct Segment {
    char* start;
    size_t size;
    segalloc_pool pool;
  };

  std::optional<Segment> segmentAt(c10::DeviceIndex device, const void* address) const {
    Segment found{};
    void* start = nullptr;
    if (auto allocator = ifOpen(device)) check(calls_->find_segment(*allocator, address, &start, &found.size, &found.pool));
    found.start = static_cast<char*>(start);
    return start ? std::optional(found) : std::nullopt;
  }

  struct Found {
    c10::DeviceIndex device;
    char* start;
    size_t size;
  };

  // Returns the live block that holds an address, on any device.
  std::optional<Found> find(const void* address) const {
    for (size_t i = 0; i < maxDevices; i++) {
      auto device = static_cast<c10::DeviceIndex>(i);
      void* start = nullptr;
      size_t size = 0;
      auto allocator = ifOpen(device);
      if (allocator) warn(calls_->lookup(*allocator, address, &start, &size));
      if (start) return Found{device, static_cast<char*>(start), size};
    }
    return std::nullopt;
  }

  // Calls a function on each allocator that is open, and on each later one before its first use.
  void onEach(std::function<segalloc_status(segalloc_allocator)> prepare) {
    auto held = lock();
    for (auto allocator : allOpen()) check(prepare(allocator));
    preparations_.push_back(std::move(prepare));
  }

  // Changes the settings of the open allocators, and of the later ones.
  void configure(const std::function<void(Settings&)>& change) {
    auto held = lock();
    Settings changed = settings_;
    change(changed);
    for (size_t i = 0; i < maxDevices; i++) {
      auto device = static_cast<c10::DeviceIndex>(i);
      if (auto allocator = ifOpen(device)) check(calls_->configure(*allocator, changed.text(device).c_str()));
    }
    settings_ = changed;
  }

  Settings settings() {
    auto held = lock();
    return settings_;
  }

  // The bound on each wait.
  std::chrono::milliseconds timeout() const { return timeout_; }

  static constexpr size_t maxDevices = std::numeric_limits<c10::DeviceIndex>::max() + 1;

 private:
  [[gnu::noinline]] segalloc_allocator openAtFirstUse(c10::DeviceIndex device) {
    {
      std::lock_guard early(earlyMutex_);
      begun_ = true;
    }
    std::lock_guard held(mutex_);
    if (auto known = ifOpen(device)) return *known;
    load();
    segalloc_allocator allocator{};
    settings_.freezeEnvironment();
    check(calls_->open("cuda", device, settings_.text(device).c_str(), &allocator));
    int64_t milliseconds = 0;
    check(calls_->get_timeout(allocator, &milliseconds));
    timeout_ = std::chrono::milliseconds(milliseconds);
    for (auto& prepare : preparations_) check(prepare(allocator));
    ids_[device].store(allocator.id, std::memory_order_release);
    return allocator;
  }

  [[gnu::noinline]] void warnOfLastError() const { TORCH_WARN(calls_->last_error()); }

  std::unique_lock<std::mutex> lock() {
    refuseIfForked();
    if (begun_) return std::unique_lock(mutex_);
    // The program may still fork, and a child must not inherit a lock that is held. So a fork waits for this one.
    std::unique_lock early(earlyMutex_);
    return begun_ ? std::unique_lock(mutex_) : std::move(early);
  }

  void load() {
    if (calls_) return;
    void* handle = dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL);
    TORCH_CHECK(handle, "cannot load segalloc: ", dlerror());
    calls_.emplace(Calls{handle});
  }

  static inline std::atomic<bool> begun_{false};  // set before any lock of the shim's is taken
  static inline std::mutex earlyMutex_;           // takes the place of mutex_ until then
  static inline bool forked_ = false;             // written only in a new child, which has one thread

  const std::string path_;
  std::array<std::atomic<uint64_t>, maxDevices> ids_{};
  std::atomic<std::chrono::milliseconds> timeout_{std::chrono::seconds(30)};

  std::mutex mutex_;
  std::optional<Calls> calls_;  // set before any id
  Settings settings_;
  std::vector<std::function<segalloc_status(segalloc_allocator)>> preparations_;
};

}  // namespace segalloc_torch
