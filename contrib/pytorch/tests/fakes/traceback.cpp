// What the shim needs of libtorch_cpu. A traceback's one Python frame holds its line.
#include "traceback.h"

#include <torch/csrc/profiler/combined_traceback.h>

// PyTorch's headers name this, and nothing calls it.
void c10::IValue::reportToTensorTypeError() const { std::abort(); }

namespace torch {

std::shared_ptr<CapturedTraceback> CapturedTraceback::gather(bool, bool, bool) {
  auto made = std::make_shared<CapturedTraceback>();
  made->frames_.push_back({nullptr, fake::line});
  fake::tracebacks++;
  return made;
}

CapturedTraceback::~CapturedTraceback() { fake::tracebacks--; }

SymbolizedTracebacks symbolize(const std::vector<CapturedTraceback*>& stacks) {
  SymbolizedTracebacks names{{{"train.py", "main", 1}}, {}};
  for (auto* stack : stacks) {
    names.tracebacks.push_back({names.all_frames.size(), 0});
    names.all_frames.push_back({"train.py", "step", static_cast<uint64_t>(stack->frames_[0].lasti)});
  }
  return names;
}

}  // namespace torch

std::shared_ptr<c10::GatheredContext> fake::gather() { return torch::CapturedTraceback::gather(true, false, false); }

int fake::lineOf(const std::shared_ptr<c10::GatheredContext>& stack) {
  return stack ? static_cast<int>(torch::symbolize({static_cast<torch::CapturedTraceback*>(stack.get())}).all_frames[1].lineno) : 0;
}
