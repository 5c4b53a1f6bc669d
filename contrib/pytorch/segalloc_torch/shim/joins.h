// PyTorch's graph_capture_record_stream_reuse. A block that another stream of a capture has used
// usually stays out of use until the capture ends. Here it comes back once its own stream has waited for that use.
#pragma once

#include <algorithm>
#include <map>
#include <set>

#include "flag.h"
#include "library.h"
#include "streams.h"

namespace segalloc_torch {

class Joins {
 public:
  explicit Joins(Library& library) : library_(library) {}

  void enable(bool on) { enabled_.set(on); }

  // Follows a block that has just been allocated, if that was in a capture.
  void follow(void* block, cudaStream_t stream) {
    auto capture = enabled_.isSet() ? captureOf(stream) : std::nullopt;
    if (!capture) return;
    std::lock_guard lock(mutex_);
    live_[block] = {block, stream, *capture, {}, {}};
    hasBlocks_.set(true);
  }

  // Takes over a record_stream within the capture that the block is from, and reports whether it is one.
  // An external stream may be gone by the time of the free, so it is left to the allocator.
  bool trackUse(void* block, c10::cuda::CUDAStream user) {
    if (!hasBlocks_.isSet() || isExternal(user)) return false;
    std::lock_guard lock(mutex_);
    auto found = live_.find(block);
    if (found == live_.end() || captureOf(user.stream()) != found->second.capture) return false;
    if (user.stream() != found->second.stream) found->second.users.insert(user.stream());
    return true;
  }

  // Takes over the free of a block that other streams of a capture have used, and reports whether it is one.
  bool deferFree(void* address) {
    if (!hasBlocks_.isSet()) return false;
    std::lock_guard lock(mutex_);
    auto found = live_.extract(address);
    if (found.empty() || found.mapped().users.empty()) return false;
    Block& block = freed_.emplace_back(std::move(found.mapped()));
    for (auto user : block.users) {
      if (auto nodes = latestNodes(user, block.capture)) block.lastUses.insert(block.lastUses.end(), nodes->begin(), nodes->end());
    }
    return true;
  }

  // Frees the blocks of a stream whose next work follows their last uses.
  void freeJoined(cudaStream_t stream) {
    if (!hasBlocks_.isSet()) return;
    std::lock_guard lock(mutex_);
    auto capture = captureOf(stream);
    auto own = [&](const Block& block) { return block.stream == stream && block.capture == capture; };
    if (std::ranges::none_of(freed_, own)) return;
    auto before = withAncestors(latestNodes(stream, *capture).value_or(std::vector<Node>()));
    freeIf([&](const Block& block) {
      return own(block) && std::ranges::all_of(block.lastUses, [&](auto node) { return before.contains(node); });
    });
  }

  // Frees the blocks of the captures that have ended, and stops following their live ones. All streams of a capture are joined at its end.
  void freeEnded() {
    if (!hasBlocks_.isSet()) return;
    std::lock_guard lock(mutex_);
    auto ended = [](const Block& block) {
      return block.users.empty() || !latestNodes(*block.users.begin(), block.capture);
    };
    freeIf(ended);
    std::erase_if(live_, [&](const auto& entry) { return ended(entry.second); });
    hasBlocks_.set(!live_.empty() || !freed_.empty());
  }

 private:
  using Node = cudaGraphNode_t;

  struct Block {
    void* address;
    cudaStream_t stream;
    unsigned long long capture;
    std::set<cudaStream_t> users;
    std::vector<Node> lastUses;
  };

  void freeIf(const std::function<bool(const Block&)>& due) {
    std::erase_if(freed_, [&](const Block& block) {
      if (!due(block)) return false;
      library_.warn(library_->free_later(block.address));
      return true;
    });
  }

  // Returns the nodes that a stream's next work would follow, if it is still in the capture.
  static std::optional<std::vector<Node>> latestNodes(cudaStream_t stream, unsigned long long capture) {
    auto status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    const Node* nodes = nullptr;
    size_t count = 0;
#if CUDART_VERSION >= 13000
    C10_CUDA_CHECK_WARN(cudaStreamGetCaptureInfo(stream, &status, &id, nullptr, &nodes, nullptr, &count));
#else
    C10_CUDA_CHECK_WARN(cudaStreamGetCaptureInfo(stream, &status, &id, nullptr, &nodes, &count));
#endif
    if (status != cudaStreamCaptureStatusActive || id != capture) return std::nullopt;
    return std::vector<Node>(nodes, nodes + count);
  }

  static std::set<Node> withAncestors(std::vector<Node> due) {
    std::set<Node> found;
    while (!due.empty()) {
      Node node = due.back();
      due.pop_back();
      if (!found.insert(node).second) continue;
      size_t count = 0;
      getDependencies(node, nullptr, &count);
      due.resize(due.size() + count);
      if (count > 0) getDependencies(node, &due[due.size() - count], &count);
    }
    return found;
  }

  static void getDependencies(Node node, Node* out, size_t* count) {
#if CUDART_VERSION >= 13000
    std::vector<cudaGraphEdgeData> edges(*count);  // Without room for these, an edge that has any is an error.
    C10_CUDA_CHECK(cudaGraphNodeGetDependencies(node, out, out ? edges.data() : nullptr, count));
#else
    C10_CUDA_CHECK(cudaGraphNodeGetDependencies(node, out, count));
#endif
  }

  Library& library_;
  Flag enabled_{Flag::joinsOn};
  Flag hasBlocks_{Flag::followedBlocks};

  std::mutex mutex_;
  std::map<void*, Block> live_;
  std::vector<Block> freed_;
};

}  // namespace segalloc_torch
