// Functions of PyTorch's that are told of something. They are never removed, and are called with no lock held.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

namespace segalloc_torch {

template <typename Function>
class Listeners {
 public:
  // Reports whether it is the first.
  bool add(Function function) {
    std::lock_guard lock(mutex_);
    all_.push_back(std::make_shared<Function>(std::move(function)));
    return all_.size() == 1;
  }

  std::vector<std::shared_ptr<Function>> now() {
    std::lock_guard lock(mutex_);
    return all_;
  }

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<Function>> all_;
};

}  // namespace segalloc_torch
