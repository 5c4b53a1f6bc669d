// The live blocks of a pool at one moment. CUDA graph trees go back to such a moment before they capture another branch.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <map>
#include <ranges>

#include "pools.h"
#include "visit.h"

namespace segalloc_torch {

struct Checkpoint : c10::cuda::CUDACachingAllocator::AllocatorState {
  struct Block {
    size_t size;
    cudaStream_t stream;
    bool operator==(const Block&) const = default;
  };

  PoolKey key;
  segalloc_pool pool;
  std::map<void*, Block> blocks;

  Checkpoint(Library& library, PoolKey key, segalloc_pool pool) : key(key), pool(pool) {
    segalloc_segment in{};
    auto add = [&](const segalloc_block& block) {
      if (in.pool.id != pool.id || block.state != SEGALLOC_ALLOCATED) return;
      blocks[reinterpret_cast<void*>(block.address)] = {block.requested, reinterpret_cast<cudaStream_t>(in.stream)};
    };
    Visitor{[&](const segalloc_segment& segment) { in = segment; }, add, nullptr}.visit(library, library.open(key.first));
  }

  // Makes these the pool's live blocks again, and returns the addresses of those that were. A block that is live already stays as it is.
  std::vector<void*> restore(Library& library, c10::DeleterFnPtr free) const {
    Checkpoint now(library, key, pool);
    std::vector<void*> before;
    for (auto& [address, block] : now.blocks) {
      before.push_back(address);
      if (!has(address, block)) free(address);
    }
    // A block takes a small rest that follows it, so its neighbour goes first.
    for (auto& [address, block] : std::views::reverse(blocks)) {
      if (now.has(address, block)) continue;
      library.check(library->pool_alloc_at(library.open(key.first), pool, address, block.size, block.stream));
    }
    return before;
  }

 private:
  bool has(void* address, const Block& block) const {
    auto found = blocks.find(address);
    return found != blocks.end() && found->second == block;
  }
};

}  // namespace segalloc_torch
