// Replays a workload on PyTorch's CUDA caching allocator, for bench/compare.
//
// Standard input:  "PASSES STREAMS SLOTS COUNT", then COUNT lines "KIND STREAM SLOT SIZE",
//                  where KIND is 0 to allocate, 1 to free and 2 to empty the cache.
// Standard output: JSON: each pass's time and peak, and the statistics after the first.
#include <c10/cuda/CUDACachingAllocator.h>
#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdint>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace torch_alloc = c10::cuda::CUDACachingAllocator;

namespace {

enum Kind { kAlloc, kFree, kEmptyCache };

struct Op {
  uint16_t kind;
  uint16_t stream;
  uint32_t slot;
  size_t size;
};

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

// Returns the statistics as JSON members, under the keys of torch.cuda.memory_stats.
std::string statistics() {
  const auto all = torch_alloc::getDeviceStats(0);
  std::ostringstream out;
  const auto add = [&out](const char* name, const auto& stats) {
    const char* pools[] = {"all", "small_pool", "large_pool"};
    for (size_t i = 0; i < 3; i++) {
      const std::string key = std::string("\"") + name + "." + pools[i] + ".";
      out << key << "current\":" << stats[i].current << ',' << key << "peak\":" << stats[i].peak << ','
          << key << "allocated\":" << stats[i].allocated << ',' << key << "freed\":" << stats[i].freed << ',';
    }
  };
  add("allocation", all.allocation);
  add("active", all.active);
  add("inactive_split", all.inactive_split);
  add("segment", all.segment);
  add("allocated_bytes", all.allocated_bytes);
  add("active_bytes", all.active_bytes);
  add("requested_bytes", all.requested_bytes);
  add("inactive_split_bytes", all.inactive_split_bytes);
  add("reserved_bytes", all.reserved_bytes);
  out << "\"num_device_alloc\":" << all.num_device_alloc << ",\"num_device_free\":" << all.num_device_free;
  return out.str();
}

void replay() {
  size_t passes = 0, stream_count = 0, slot_count = 0, op_count = 0;
  std::cin >> passes >> stream_count >> slot_count >> op_count;
  std::vector<Op> ops(op_count);
  size_t timed = 0;
  for (Op& op : ops) {
    std::cin >> op.kind >> op.stream >> op.slot >> op.size;
    if (op.stream >= stream_count || op.slot >= slot_count) throw std::runtime_error("a stream or slot is out of range");
    timed += op.kind != kEmptyCache;
  }
  if (!std::cin || timed == 0) throw std::runtime_error("cannot read the workload");

  check(cudaSetDevice(0));
  check(cudaFree(nullptr));  // makes the context
  torch_alloc::init(1);
  std::vector<cudaStream_t> streams(stream_count, nullptr);
  for (size_t i = 1; i < stream_count; i++) check(cudaStreamCreateWithFlags(&streams[i], cudaStreamNonBlocking));

  std::vector<void*> blocks(slot_count, nullptr);
  std::string first_pass;
  std::cout << "{\"passes\":[";
  for (size_t pass = 0; pass < passes; pass++) {
    torch_alloc::resetPeakStats(0);
    const auto start = std::chrono::steady_clock::now();
    for (const Op& op : ops) {
      if (op.kind == kAlloc) {
        blocks[op.slot] = torch_alloc::raw_alloc_with_stream(op.size, streams[op.stream]);
      } else if (op.kind == kFree) {
        torch_alloc::raw_delete(blocks[op.slot]);
        blocks[op.slot] = nullptr;
      } else {
        torch_alloc::emptyCache();
      }
    }
    const std::chrono::duration<double, std::nano> elapsed = std::chrono::steady_clock::now() - start;
    std::cout << (pass > 0 ? "," : "") << "{\"ns_per_op\":" << elapsed.count() / timed
              << ",\"peak_reserved_bytes\":" << torch_alloc::getDeviceStats(0).reserved_bytes[0].peak << '}';
    for (void*& block : blocks) {
      torch_alloc::raw_delete(block);
      block = nullptr;
    }
    if (pass == 0) first_pass = statistics();
  }
  std::cout << "],\"stats\":{" << first_pass << "}}\n";
}

}  // namespace

int main() {
  std::ios::sync_with_stdio(false);
  try {
    replay();
  } catch (const std::exception& e) {
    std::cerr << "torch-replay: " << e.what() << '\n';
    return 1;
  }
}
