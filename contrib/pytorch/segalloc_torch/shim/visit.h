// segalloc_visit for C++ functions.
#pragma once

#include <exception>
#include <functional>

#include "library.h"

namespace segalloc_torch {

struct Visitor {
  std::function<void(const segalloc_segment&)> segment;
  std::function<void(const segalloc_block&)> block;
  std::function<void(const segalloc_event&)> event;  // It may be empty, which spares a copy of the history.

  void visit(Library& library, segalloc_allocator allocator) {
    segalloc_visitor calls{pass<&Visitor::segment>, pass<&Visitor::block>, nullptr, this};
    if (event) calls.event = pass<&Visitor::event>;
    library.check(library->visit(allocator, &calls));
    if (failure) std::rethrow_exception(failure);
  }

  std::exception_ptr failure = nullptr;  // It waits here, since it must not pass through Go.

 private:
  template <auto function, typename Item>
  static void pass(void* argument, const Item* item) noexcept {
    auto& visitor = *static_cast<Visitor*>(argument);
    try {
      if (!visitor.failure) (visitor.*function)(*item);
    } catch (...) {
      visitor.failure = std::current_exception();
    }
  }
};

}  // namespace segalloc_torch
