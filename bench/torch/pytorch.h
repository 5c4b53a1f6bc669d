// PyTorch's CUDA caching allocator.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <sstream>

#include "gpu.h"

// libc10_cuda exports this without a header, for libtorch_cuda, which is not linked here.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*)(DeviceIndex));
}

namespace torch_alloc = c10::cuda::CUDACachingAllocator;

class PyTorch {
 public:
  using Block = void*;

  // PyTorch takes its settings from the environment. This makes sure that they are the ones meant.
  explicit PyTorch(bool expandable) {
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex device) { return device == 0; });
    torch_alloc::init(1);
    const Block block = allocate(1, nullptr);
    if (torch_alloc::snapshot().segments.at(0).is_expandable != expandable) {
      throw std::runtime_error("PYTORCH_CUDA_ALLOC_CONF did not set expandable_segments as it should");
    }
    free(block);
  }

  Block allocate(size_t size, cudaStream_t stream) { return torch_alloc::raw_alloc_with_stream(size, stream); }

  void free(Block block) { torch_alloc::raw_delete(block); }

  // Frees a block that another stream has used.
  void free_after(Block block, cudaStream_t user) {
    const c10::DataPtr owner(block, block, torch_alloc::get()->raw_deleter(), c10::Device(c10::DeviceType::CUDA, 0));
    torch_alloc::recordStream(owner, c10::cuda::getStreamFromExternal(user, 0));
  }

  void empty_cache() { torch_alloc::emptyCache(); }
  void reset_peaks() { torch_alloc::resetPeakStats(0); }
  void reset_sums() { torch_alloc::resetAccumulatedStats(0); }
  int64_t peak_reserved() { return torch_alloc::getDeviceStats(0).reserved_bytes[0].peak; }

  // Returns a number that rises when the allocator takes memory from the device.
  int64_t growth() { return torch_alloc::getDeviceStats(0).reserved_bytes[0].allocated; }

  // Returns JSON members, under the keys of torch.cuda.memory_stats.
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
};
