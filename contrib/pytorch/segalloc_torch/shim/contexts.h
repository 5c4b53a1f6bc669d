// Where the program was at a call to the allocator. segalloc keeps a pointer to each Context as the stack of a block or an event.
#pragma once

#include <c10/core/Allocator.h>
#include <segalloc.h>
#include <torch/csrc/profiler/combined_traceback.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace segalloc_torch {

struct Context {
  std::shared_ptr<c10::GatheredContext> stack;  // from PyTorch's recorder, or null
  bool showsPast = false;                       // Otherwise only a live block shows the stack, and no event or segment does.
  std::string compiledRegion = "N/A";
  std::string metadata;

  std::shared_ptr<c10::GatheredContext> pastStack() const { return showsPast ? stack : nullptr; }

  // It is that of the call that this thread is making, or null.
  static inline thread_local const Context* current = nullptr;

  static const Context& of(uintptr_t handle) {
    static const Context* none = new Context;
    return handle ? *reinterpret_cast<Context*>(handle) : *none;
  }
};

// The functions of a segalloc_stack_source.
class Contexts {
 public:
  static const segalloc_stack_source* source() {
    static const segalloc_stack_source calls{capture, resolve, release};
    return &calls;
  }

  // Destroys the contexts that segalloc has released. Its own threads must not, since they run on while PyTorch's globals are destroyed.
  static void sweep() {
    std::vector<std::unique_ptr<Context>> due;
    std::lock_guard lock(released().mutex);
    due.swap(released().contexts);
  }

 private:
  struct Released {
    std::mutex mutex;
    std::vector<std::unique_ptr<Context>> contexts;
  };

  struct Table {
    torch::SymbolizedTracebacks names;
    std::vector<segalloc_frame> frames;
    std::vector<uint64_t> indices;
    std::vector<size_t> ends;
  };

  static Released& released() {
    static auto* one = new Released;
    return *one;
  }

  static uintptr_t capture() noexcept {
    return Context::current ? reinterpret_cast<uintptr_t>(new Context(*Context::current)) : 0;
  }

  static void release(uintptr_t handle) noexcept {
    std::lock_guard lock(released().mutex);
    released().contexts.emplace_back(reinterpret_cast<Context*>(handle));
  }

  static torch::CapturedTraceback* tracebackOf(uintptr_t handle) {
    return dynamic_cast<torch::CapturedTraceback*>(Context::of(handle).stack.get());
  }

  // PyTorch takes Python's lock for this. A dump without stacks is better than none, so a failure only warns.
  static void resolve(const uintptr_t* handles, size_t count, segalloc_frame_table* out) noexcept try {
    std::vector<torch::CapturedTraceback*> tracebacks;
    for (size_t i = 0; i < count; i++) {
      if (auto traceback = tracebackOf(handles[i])) tracebacks.push_back(traceback);
    }
    thread_local Table table;
    table = {torch::symbolize(tracebacks), {}, {}, {}};
    for (auto& frame : table.names.all_frames) {
      table.frames.push_back({frame.funcname.c_str(), frame.filename.c_str(), static_cast<int64_t>(frame.lineno)});
    }
    auto next = table.names.tracebacks.begin();
    for (size_t i = 0; i < count; i++) {
      if (tracebackOf(handles[i])) std::ranges::copy(*next++, std::back_inserter(table.indices));
      table.ends.push_back(table.indices.size());
    }
    *out = {table.frames.data(), table.frames.size(), table.indices.data(), table.ends.data()};
  } catch (const std::exception& e) {
    TORCH_WARN("segalloc cannot look up the stacks of a snapshot: ", e.what());
  }
};

}  // namespace segalloc_torch
