// What the Python package calls, through ctypes. Each returns NULL, or the message of its failure.
#include "allocator.h"
#include "nccl/redirect.h"

namespace {

using segalloc_torch::Allocator;

template <typename Body>
const char* attempt(Body body) noexcept {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const c10::Error& e) {
    message = e.what_without_backtrace();
  } catch (const std::exception& e) {
    message = e.what();
  }
  return message.c_str();
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default"))) const char*

EXPORT segalloc_torch_install(const char* path, const char* settings) {
  return attempt([&] {
    TORCH_CHECK(!c10::cuda::CUDACachingAllocator::get()->initialized(),
                "call segalloc_torch.install() before the first use of CUDA, and install no other allocator");
    Allocator::installed = new Allocator(path, settings);
    auto* inPyTorch = reinterpret_cast<const void*>(torch::cuda::CUDAPluggableAllocator::changeCurrentAllocator);
    segalloc_torch::nccl::Redirect::install(inPyTorch, Allocator::installed->launches);
    torch::cuda::CUDAPluggableAllocator::changeCurrentAllocator({Allocator::installed, [](auto*) {}});
    c10::SetAllocator(c10::DeviceType::CUDA, Allocator::installed);  // torch.accelerator looks here
  });
}

// The tuning is the keys of PyTorch's settings that segalloc's have too.
EXPORT segalloc_torch_tune(const char* tuning, int reusesInCaptures) {
  return attempt([&] {
    Allocator::installed->library.configure([&](auto& settings) { settings.tuning = tuning; });
    Allocator::installed->joins.enable(reusesInCaptures);
  });
}

EXPORT segalloc_torch_notice_failed_captures() {
  return attempt([&] { Allocator::installed->noticeFailedCaptures(); });
}

EXPORT segalloc_torch_counters(int device, int64_t* reclaims, int64_t* handovers) {
  return attempt([&] {
    auto stats = Allocator::installed->stats(device);
    *reclaims = stats.num_reclaims;
    *handovers = stats.num_handovers;
  });
}

EXPORT segalloc_torch_record_history(size_t events) {
  return attempt([&] { Allocator::installed->history.keep(events, true); });
}

EXPORT segalloc_torch_dump(int currentDevice, const char* path) {
  return attempt([&] {
    auto& library = Allocator::installed->library;
    if (library.allOpen().empty()) library.open(currentDevice);
    auto all = library.allOpen();
    library.check(library->dump(all.data(), all.size(), path));
  });
}

EXPORT segalloc_torch_close_stream(int device, void* stream) {
  return attempt([&] { Allocator::installed->closeStream(device, static_cast<cudaStream_t>(stream)); });
}
