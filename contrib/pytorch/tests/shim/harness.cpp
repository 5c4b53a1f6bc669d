// Usage: tests LIBSEGALLOC [PART_OF_A_NAME]
#include "harness.h"

#include <sys/wait.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iostream>

namespace {

const char* library;

auto& tests() {
  static std::vector<std::pair<std::string, Body>> all;
  return all;
}

struct : c10::WarningHandler {
  std::string text;
  void process(const c10::Warning& warning) override { text += warning.msg() + "\n"; }
} warnings;

}  // namespace

bool enrol(const char* name, Body test) { return tests().emplace_back(name, test), true; }

void expect(bool holds, const std::string& what, const char* file, int line) {
  if (holds) return;
  std::cerr << file << ":" << line << ": expected " << what << std::endl;
  _exit(1);
}

void expectHas(const std::string& text, const std::string& part, const char* file, int line) {
  expect(text.find(part) != text.npos, '"' + part + "\" in: " + text, file, line);
}

bool passesInAChild(Body body) {
  pid_t child = fork();
  if (child == 0) {
    alarm(30);  // for a hang
    body();
    std::exit(0);
  }
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

const char* libraryPath() { return library; }

void install(const std::string& settings) {
  EXPECT(!segalloc_torch_install(library, settings.c_str()));
  allocator().init(fake::gpus);
}

std::string takeWarnings() { return std::exchange(warnings.text, ""); }

c10::WarningHandler* warningHandler() { return &warnings; }

std::string snapshot() {
  std::string folder = std::filesystem::temp_directory_path() / "segalloc-XXXXXX";
  EXPECT(mkdtemp(folder.data()));
  EXPECT(!segalloc_torch_dump(fake::currentGpu(), (folder + "/snapshot.json").c_str()));
  std::ifstream file(folder + "/snapshot.json");
  std::string text(std::istream_iterator<char>(file), {});  // without its spaces
  std::filesystem::remove_all(folder);
  return text;
}

c10::cuda::CUDAStream wrap(Stream stream) {
  return c10::cuda::getStreamFromExternal(stream == standard(stream->gpu) ? nullptr : stream, stream->gpu);
}

Block allocate(size_t size, Stream stream) {
  fake::currentGpu() = stream->gpu;
  c10::cuda::setCurrentCUDAStream(wrap(stream));
  return allocator().allocate(size);
}

void announceCapture(Stream stream, Pool pool) {
  c10::cuda::setCurrentCUDAStream(wrap(stream));
  allocator().beginAllocateToPool(stream->gpu, pool, [](cudaStream_t) { return false; });
}

Stream beginCapture(Pool pool, Stream stream) {
  announceCapture(stream, pool);
  fake::capture(stream);
  return stream;
}

void endCapture(Pool pool, Stream stream) {
  fake::endCapture(stream);
  allocator().endAllocateToPool(stream->gpu, pool);
}

MemPool::MemPool(Pool id, c10::cuda::CUDACachingAllocator::CUDAAllocator* source) : id(id) {
#if TORCH_VERSION_MINOR > 9
  allocator().createOrIncrefPool(0, id, source ? std::shared_ptr<std::remove_pointer_t<decltype(source)>>(source, [](auto*) {}) : nullptr);
#else
  allocator().createOrIncrefPool(0, id, source);
#endif
}

MemPool::~MemPool() {
  allocator().releasePool(0, id);
  allocator().emptyCache(id);
}

Block MemPool::allocate(size_t size, Stream stream) {
  Block block;
  inPool(id, [&] { block = ::allocate(size, stream); });
  return block;
}

void inPool(Pool pool, Body body) {
  allocator().beginAllocateToPool(0, pool, [own = std::this_thread::get_id()](cudaStream_t) { return own == std::this_thread::get_id(); });
  auto end = [&](void*) {
    allocator().endAllocateToPool(0, pool);
    allocator().releasePool(0, pool);
  };
  std::shared_ptr<void> ending(nullptr, end);
  body();
}

c10::cuda::CUDACachingAllocator::CUDAAllocator* cudaMallocSource() {
  static struct Source : torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator {
    Source() : CUDAPluggableAllocator(nullptr, nullptr) {}
    void raw_delete(void* start) override { cudaFree(start); }
    void* raw_alloc(size_t size) override {
      void* start = nullptr;
      cudaMalloc(&start, size);
      return start;
    }
  } source;
  return &source;
}

int main(int count, char** arguments) {
  EXPECT(count == 2 || count == 3);
  library = arguments[1];
  c10::WarningUtils::set_warning_handler(&warnings);
  int passed = 0, failed = 0;
  for (auto& named : tests()) {
    if (count == 3 && named.first.find(arguments[2]) == std::string::npos) continue;
    bool passes = passesInAChild([&] {
      named.second();
      expect(warnings.text.empty(), "no warning, and got: " + warnings.text, __FILE__, __LINE__);
    });
    if (!passes) std::cerr << "FAIL " << named.first << std::endl;
    ++(passes ? passed : failed);
  }
  std::cout << passed << " passed, " << failed << " failed" << std::endl;
  return failed > 0 || passed == 0;
}
