// The conditions under which an allocation or a free may need more than one call to segalloc.
//
// PyTorch runs so much code between two allocations that little of the shim stays in the processor's nearest caches.
// So the flags are bits of one word, and while that is zero a call touches none of the code and the data behind them.
#pragma once

#include <atomic>

namespace segalloc_torch {

class Flag {
 public:
  enum Name { uncachedOn, uncachedBlocks, openScopes, heldBlocks, joinsOn, followedBlocks, sentBlocks, historyOn };

  explicit Flag(Name name) : bit_(1u << name) { set(false); }

  static bool anySet() { return word_ != 0; }

  bool isSet() const { return word_ & bit_; }

  void set(bool on) {
    if (on) word_ |= bit_;
    else word_ &= ~bit_;
  }

 private:
  static inline std::atomic<unsigned> word_{0};
  const unsigned bit_;
};

}  // namespace segalloc_torch
