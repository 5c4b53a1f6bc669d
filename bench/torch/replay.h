// Replays a workload, as replay.Player does.
#pragma once

#include <algorithm>
#include <istream>
#include <ostream>

#include "gpu.h"

template <class Allocator>
class Player {
 public:
  explicit Player(Allocator& allocator) : allocator_(allocator) {}

  // Reads "STREAMS SLOTS COUNT", and then COUNT times "KIND STREAM SLOT SIZE".
  void load(std::istream& in) {
    size_t stream_count = 0, slot_count = 0, op_count = 0;
    in >> stream_count >> slot_count >> op_count;
    ops_.resize(op_count);
    count_ = 0;
    for (Op& op : ops_) {
      in >> op.kind >> op.stream >> op.slot >> op.size;
      if (op.stream >= stream_count || op.slot >= slot_count) throw std::runtime_error("a stream or slot is out of range");
      count_ += op.kind != kEmptyCache;
    }
    if (!in || count_ == 0) throw std::runtime_error("cannot read the workload");
    streams_ = default_and_streams(stream_count - 1);
    blocks_.assign(slot_count, Block{});
  }

  void passes(int64_t n, std::ostream& out) {
    int64_t elapsed = 0, grew = 0, peak = 0;
    for (int64_t i = 0; i < n; i++) {
      allocator_.reset_peaks();
      const int64_t before = allocator_.growth();
      const int64_t start = now_ns();
      for (const Op& op : ops_) play(op);
      elapsed += now_ns() - start;
      grew += allocator_.growth() > before;
      peak = allocator_.peak_reserved();
      free_the_rest();
    }
    out << "\"ops\":" << n * count_ << ",\"ns\":" << elapsed << ",\"grew\":" << grew << ",\"peak_reserved\":" << peak;
  }

  // Makes one pass, with one reading of the clock after each operation.
  void latencies(std::ostream& out) {
    allocator_.reset_peaks();
    const std::vector<int64_t> times = time_each([this](const Op& op) { play(op); });
    free_the_rest();
    const std::vector<int64_t> clock = time_each([](const Op&) {});
    const size_t n = times.size();
    out << "\"ops\":" << n << ",\"p50\":" << times.at(n / 2) << ",\"p99\":" << times[n * 99 / 100]
        << ",\"worst\":" << times.back() << ",\"clock\":" << clock[n / 2];
  }

 private:
  using Block = typename Allocator::Block;

  enum Kind { kAlloc, kFree, kEmptyCache };

  struct Op {
    uint16_t kind;
    uint16_t stream;
    uint32_t slot;
    size_t size;
  };

  void play(const Op& op) {
    if (op.kind == kAlloc) {
      blocks_[op.slot] = allocator_.allocate(op.size, streams_[op.stream]);
    } else if (op.kind == kFree) {
      allocator_.free(blocks_[op.slot]);
      blocks_[op.slot] = Block{};
    } else {
      allocator_.empty_cache();
    }
  }

  // Returns the times, sorted.
  template <class Call>
  std::vector<int64_t> time_each(Call call) {
    std::vector<int64_t> times(ops_.size());
    int64_t last = now_ns();
    for (size_t i = 0; i < ops_.size(); i++) {
      call(ops_[i]);
      const int64_t now = now_ns();
      times[i] = now - last;
      last = now;
    }
    std::sort(times.begin(), times.end());
    return times;
  }

  void free_the_rest() {
    for (Block& block : blocks_) {
      allocator_.free(block);
      block = Block{};
    }
  }

  Allocator& allocator_;
  std::vector<Op> ops_;
  int64_t count_ = 0;  // allocations and frees
  std::vector<cudaStream_t> streams_;
  std::vector<Block> blocks_;
};
