// PyTorch's private pools, those of graphs and MemPools, as segalloc's pools.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include "library.h"
#include "sources.h"

namespace segalloc_torch {

using PoolKey = std::pair<c10::DeviceIndex, c10::MempoolId_t>;
using StreamFilter = std::function<bool(cudaStream_t)>;

class Pools {
 public:
  explicit Pools(Library& library) : library_(library) {}

  // Counts a user of a pool: a graph, or a scope that allocates from it.
  void use(PoolKey key) {
    std::lock_guard lock(mutex_);
    pools_[key].users++;
    pools_[key].failed = false;
  }

  // Counts a MemPool. Its allocator may be null.
  void useAsMemPool(PoolKey key, std::shared_ptr<c10::cuda::CUDACachingAllocator::CUDAAllocator> allocator) {
    std::lock_guard lock(mutex_);
    Pool& pool = pools_[key];
    pool.users++;
    pool.isMemPool = true;
    if (allocator && !pool.source) pool.source.reset(new Sources::Source{key.first, std::move(allocator)});
  }

  // A launch of a graph that has been destroyed may still be running, so the memory waits for collect.
  void release(PoolKey key) {
    std::lock_guard lock(mutex_);
    if (auto pool = pools_.find(key); pool != pools_.end() && pool->second.users > 0) pool->second.users--;
  }

  int users(PoolKey key) {
    std::lock_guard lock(mutex_);
    return existing(key).users;
  }

  bool isMemPool(segalloc_pool made) {
    std::lock_guard lock(mutex_);
    return std::ranges::any_of(pools_, [&](auto& entry) { return entry.second.isMemPool && entry.second.made && entry.second.made->id == made.id; });
  }

  // A MemPool's constructor sets its flags, before anything is allocated.
  void addFlag(PoolKey key, unsigned flag) {
    std::lock_guard lock(mutex_);
    Pool& pool = existing(key);
    TORCH_CHECK(!pool.made || pool.flags & flag, "segalloc cannot change a pool that has been used");
    pool.flags |= flag;
  }

  // Returns segalloc's pool, which is made now if need be.
  segalloc_pool open(PoolKey key) {
    auto allocator = library_.open(key.first);
    std::lock_guard lock(mutex_);
    Pool& pool = existing(key);
    if (!pool.made) pool.made = create(allocator, key.second, pool);
    return *pool.made;
  }

  void addGraph(PoolKey key, segalloc_graph graph) {
    std::lock_guard lock(mutex_);
    existing(key).graphs.push_back(graph);
  }

  // Says whether a pool's latest capture has failed unannounced. If that was its only one, and nothing else can
  // name the pool, no release will come. A graph's own pool has an id (n, 0), and one from graph_pool_handle or a MemPool (0, n).
  void setFailed(PoolKey key, bool failed) {
    std::lock_guard lock(mutex_);
    if (auto pool = pools_.find(key); pool != pools_.end()) {
      pool->second.failed = failed && key.second.first != 0 && pool->second.graphs.size() == 1;
    }
  }

  // Closes the pools that have no user left, or only the given one, and reports whether it has closed any. For one that has had
  // graphs it waits for the device, so it is for where PyTorch's allocator waits: in empty_cache, and before failing.
  bool collect(c10::MempoolId_t only = {0, 0}) {
    bool collected = false;
    std::map<c10::DeviceIndex, bool> idle;
    for (auto& [key, pool] : takeUnused(only)) {
      if (!pool.graphs.empty() && !idle.contains(key.first)) idle[key.first] = library_.synchronize(key.first);
      if ((pool.graphs.empty() || idle[key.first]) && close(key.first, pool)) {
        collected = true;
        continue;
      }
      std::lock_guard lock(mutex_);
      unused_.emplace_back(key, std::move(pool));
    }
    return collected;
  }

 private:
  struct Pool {
    int users = 0;
    bool isMemPool = false;
    bool failed = false;
    unsigned flags = 0;
    std::unique_ptr<Sources::Source> source;
    std::optional<segalloc_pool> made;
    std::vector<segalloc_graph> graphs;  // All go with the last: PyTorch does not say which one it destroys.
  };

  Pool& existing(PoolKey key) {
    auto pool = pools_.find(key);
    TORCH_CHECK(pool != pools_.end(), "GPU ", int{key.first}, " has no pool (", key.second.first, ", ", key.second.second, ")");
    return pool->second;
  }

  // A MemPool places blocks as PyTorch does, and releases nothing while it lives.
  // Ranks that allocate alike in one then have the same segments and offsets, which NVLS and windows need.
  segalloc_pool create(segalloc_allocator allocator, c10::MempoolId_t id, const Pool& pool) {
    auto name = c10::str(pool.isMemPool ? "MemPool (" : "graph pool (", id.first, ", ", id.second, ")");
    segalloc_pool_options options{};
    options.name = name.c_str();
    options.policy = pool.isMemPool ? "torch" : nullptr;
    options.shown_as[0] = id.first;
    options.shown_as[1] = id.second;
    options.flags = pool.flags;
    if (pool.source) {
      options.map = Sources::map;
      options.unmap = Sources::unmap;
      options.argument = pool.source.get();
    }
    segalloc_pool made{};
    library_.check(library_->pool_create(allocator, &options, sizeof options, &made));
    return made;
  }

  std::vector<std::pair<PoolKey, Pool>> takeUnused(c10::MempoolId_t only) {
    bool all = only == c10::MempoolId_t{0, 0};
    std::lock_guard lock(mutex_);
    std::vector<std::pair<PoolKey, Pool>> taken;
    if (all) taken.swap(unused_);
    for (auto it = pools_.begin(); it != pools_.end();) {
      auto& [key, pool] = *it;
      if ((pool.users > 0 && !pool.failed) || (!all && key.second != only)) {
        ++it;
        continue;
      }
      if (pool.made) taken.emplace_back(key, std::move(pool));
      it = pools_.erase(it);
    }
    return taken;
  }

  // A graph cannot be closed while another thread captures. The pool is then left for the next collect.
  bool close(c10::DeviceIndex device, Pool& pool) {
    auto allocator = library_.open(device);
    for (; !pool.graphs.empty(); pool.graphs.pop_back()) {
      auto status = library_->graph_close(allocator, pool.graphs.back());
      library_.warn(status);
      if (status != SEGALLOC_OK) return false;
    }
    library_.warn(library_->pool_close(allocator, *pool.made));
    return true;
  }

  Library& library_;

  std::mutex mutex_;
  std::map<PoolKey, Pool> pools_;
  std::vector<std::pair<PoolKey, Pool>> unused_;  // These could not be closed yet.
};

}  // namespace segalloc_torch
