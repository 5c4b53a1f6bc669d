// The peer of bench/speed: it times one allocator, which its argument names, on request.
//
// It answers each request on standard input with a line of JSON, and exits at the first error.
//
//   versions                             of PyTorch, the compiler and the driver's CUDA
//   load WORKLOAD                        see Player::load
//   passes N                             replays the workload N times
//   latencies                            replays it once, and times each operation
//   statistics                           PyTorch's
//   pairs N THREADS STREAMS SIZE CROSS TWO
//                                        see Pairs
//   first SIZE                           empties the cache, and times one allocation
//   reset                                empties the cache, and clears the statistics
#include <iostream>

#include "driver.h"
#include "pairs.h"
#include "pytorch.h"
#include "replay.h"

namespace {

template <class T>
T next() {
  T value{};
  if (!(std::cin >> value)) throw std::runtime_error("a request lacks a number");
  return value;
}

void versions(std::ostream& out) {
  int cuda = 0;
  check(cuDriverGetVersion(&cuda));
  out << "\"versions\":{\"pytorch\":\"" PYTORCH_VERSION "\",\"cxx\":\"" __VERSION__ "\",\"cuda\":\"" << cuda / 1000 << '.'
      << cuda % 1000 / 10 << "\"}";
}

template <class Allocator>
void serve(Allocator allocator) {
  Player<Allocator> player(allocator);
  for (std::string request; std::cin >> request;) {
    std::ostringstream out;
    if (request == "versions") {
      versions(out);
    } else if (request == "load") {
      player.load(std::cin);
    } else if (request == "passes") {
      player.passes(next<int64_t>(), out);
    } else if (request == "latencies") {
      player.latencies(out);
    } else if (request == "statistics") {
      out << "\"statistics\":{" << allocator.statistics() << '}';
    } else if (request == "pairs") {
      const auto n = next<int64_t>();
      time_pairs(allocator, Pairs{next<size_t>(), next<size_t>(), next<size_t>(), next<bool>(), next<bool>()}, n, out);
    } else if (request == "first") {
      time_first_block(allocator, next<size_t>(), out);
    } else if (request == "reset") {
      allocator.empty_cache();
      allocator.reset_peaks();
      allocator.reset_sums();
    } else {
      throw std::runtime_error("unknown request " + request);
    }
    check(cudaDeviceSynchronize());  // the next turn is another process's
    std::cout << '{' << out.str() << '}' << std::endl;
  }
}

}  // namespace

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  const std::string name = argc == 2 ? argv[1] : "";
  if (name != "pytorch" && name != "pytorch-expandable" && name != "cuMemAllocAsync" && name != "cuMemAlloc") {
    std::cerr << "usage: speed-peer pytorch|pytorch-expandable|cuMemAllocAsync|cuMemAlloc\n";
    return 2;
  }
  try {
    enter_context();
    if (name == "cuMemAllocAsync") {
      serve(DriverPool());
    } else if (name == "cuMemAlloc") {
      serve(DriverRaw());
    } else {
      serve(PyTorch(name == "pytorch-expandable"));
    }
  } catch (const std::exception& e) {
    std::cerr << "speed-peer: " << name << ": " << e.what() << '\n';
    return 1;
  }
}
