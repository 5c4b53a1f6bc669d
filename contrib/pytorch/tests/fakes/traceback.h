// Stacks as PyTorch's recorder makes them, with a line of a test's choice.
#pragma once

#include <c10/core/Allocator.h>

namespace fake {

inline thread_local int line = 0;
inline std::atomic<int> tracebacks{0};  // that exist

// Returns a stack of train.py, in which main has called step, and that is at the line above.
std::shared_ptr<c10::GatheredContext> gather();

// Returns 0 for null.
int lineOf(const std::shared_ptr<c10::GatheredContext>& stack);

}  // namespace fake
