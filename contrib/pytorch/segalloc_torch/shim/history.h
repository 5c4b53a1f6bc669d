// torch.cuda.memory._record_memory_history. segalloc keeps the events, and this keeps what only PyTorch has.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <chrono>
#include <deque>
#include <set>

#include "contexts.h"
#include "flag.h"
#include "library.h"

namespace segalloc_torch {

class History {
 public:
  using Level = c10::cuda::CUDACachingAllocator::RecordContext;
  using Recorder = c10::cuda::CUDACachingAllocator::CreateContextFn;
  using Annotations = decltype(c10::cuda::CUDACachingAllocator::SnapshotInfo::external_annotations);

  // These are the calling thread's, as in PyTorch.
  static inline thread_local std::string metadata;
  static inline thread_local std::vector<std::string> compiledRegions;

  // While it lives, the calls that this thread makes have a context. Make it with no lock held: PyTorch's recorder takes Python's.
  class Call {
   public:
    // The stack is recorded if PyTorch has asked for this level or a higher one.
    Call(History& history, Level level) {
      if (history.enabled()) [[unlikely]] begin(history, level);
    }
    ~Call() {
      if (context_) Context::current = outer_;
    }

   private:
    void begin(History& history, Level level) {
      Contexts::sweep();
      Context context;
      Level asked = history.level_;
      if (Recorder recorder = history.recorder_; recorder && asked >= level) context.stack = recorder();
      context.showsPast = asked >= Level::ALLOC;
      context.metadata = metadata;
      if (!compiledRegions.empty()) context.compiledRegion = compiledRegions.back();
      context_ = std::make_unique<Context>(std::move(context));
      outer_ = std::exchange(Context::current, context_.get());
    }

    std::unique_ptr<Context> context_;
    const Context* outer_ = nullptr;
  };

  explicit History(Library& library) : library_(library) {
    library.onEach([this](segalloc_allocator allocator) { return followStacks(allocator); });
  }

  bool enabled() const { return enabled_.isSet(); }

  void record(bool enabled, Recorder recorder, size_t events, Level level, bool clear, const std::vector<std::string>& skipped) {
    Library::refuseIfForked();
    events = enabled ? std::clamp<size_t>(events, 1, std::numeric_limits<int64_t>::max()) : 0;
    std::lock_guard lock(mutex_);
    recorder_ = recorder;
    level_ = level;
    enabled_.set(enabled);
    skipped_ = {skipped.begin(), skipped.end()};
    mostAnnotations_ = events;
    if (clear || !enabled) annotations_.clear();
    keep(events, clear);
    for (auto allocator : library_.allOpen()) library_.check(followStacks(allocator));
    Contexts::sweep();
  }

  // Keeps so many events for each device. A change of that number discards those kept so far too.
  void keep(size_t events, bool clear) {
    library_.configure([&](Settings& settings) { settings.history = events; });
    if (!clear) return;
    for (auto allocator : library_.allOpen()) library_.check(library_->record_history(allocator, events));
  }

  void annotate(c10::DeviceIndex device, const std::vector<std::pair<std::string, std::string>>& entries) {
    if (!enabled_.isSet()) return;
    Annotations::value_type annotation(device, 0);
    auto now = std::chrono::system_clock::now().time_since_epoch();
    annotation.time_.t_ = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
    for (auto& [name, value] : entries) annotation.recordUserMetadata(name, value);
    std::lock_guard lock(mutex_);
    annotations_.push_back(std::move(annotation));
    while (annotations_.size() > mostAnnotations_) annotations_.pop_front();
  }

  Annotations annotations() {
    std::lock_guard lock(mutex_);
    return {annotations_.begin(), annotations_.end()};
  }

  // Returns the names of the actions that PyTorch's snapshots leave out. segalloc's own dumps need them all for a replay.
  std::set<std::string> skipped() {
    std::lock_guard lock(mutex_);
    return skipped_;
  }

 private:
  segalloc_status followStacks(segalloc_allocator allocator) {
    return library_->record_stacks(allocator, enabled_.isSet() ? Contexts::source() : nullptr);
  }

  Library& library_;
  Flag enabled_{Flag::historyOn};
  std::atomic<Recorder> recorder_{nullptr};
  std::atomic<Level> level_{Level::NEVER};

  std::mutex mutex_;
  std::set<std::string> skipped_;
  std::deque<Annotations::value_type> annotations_;
  size_t mostAnnotations_ = 0;
};

}  // namespace segalloc_torch
