#include "gpu.h"

#include <cstdio>
#include <cstdlib>
#include <thread>

namespace fake {

Machine& machine() {
  static Machine* one = [] {
    auto* made = new Machine;  // it outlasts the destructors that run at exit
    for (int gpu = 0; gpu < gpus; gpu++) made->streams.push_back(new CUstream_st{gpu});
    return made;
  }();
  return *one;
}

int& currentGpu() {
  thread_local int gpu = 0;
  return gpu;
}

int& captureMode() {
  thread_local int mode = 0;
  return mode;
}

Stream newStream(int gpu) {
  LOCKED;
  return machine().streams.emplace_back(new CUstream_st{gpu});
}

Stream newExternalStream(int gpu) {
  Stream stream = newStream(gpu);
  stream->external = true;
  return stream;
}

void reuseHandle(Stream destroyed) {
  LOCKED;
  Stream old = newStream(destroyed->gpu);
  *old = *destroyed;
  destroyed->done = destroyed->work.size();
  destroyed->destroyed = false;
  destroyed->serial++;
}

void addNode(Stream stream) { stream->latestNodes = {new CUgraphNode_st{stream->latestNodes}}; }

void waitInCapture(Stream stream, Stream other) {
  stream->capture = other->capture;
  stream->latestNodes.insert(stream->latestNodes.end(), other->latestNodes.begin(), other->latestNodes.end());
}

void launch(Stream stream, const void* address) {
  LOCKED;
  demand(mappingOf(address), "a kernel on memory that is not mapped");
  stream->work.push_back(address);
}

void finish(Stream stream) {
  LOCKED;
  stream->done = stream->work.size();
}

void capture(Stream stream, Stream joined) {
  static unsigned long long last = 0;
  LOCKED;
  stream->capture = joined ? joined->capture : ++last;
}

void endCapture(Stream origin) {
  LOCKED;
  auto id = origin->capture;
  for (auto stream : machine().streams) {
    if (stream->capture == id) stream->capture = 0, stream->invalidated = false;
  }
}

const Mapping* mappingOf(const void* address) {
  LOCKED;
  for (auto& [start, mapping] : machine().mappings) {
    if (reinterpret_cast<uintptr_t>(address) - start < mapping.size) return &mapping;
  }
  return nullptr;
}

void demand(bool rule, const char* breach) {
  if (rule) return;
  std::fprintf(stderr, "fake GPU: %s\n", breach);
  std::_Exit(EXIT_FAILURE);
}

Stream resolve(Stream stream, int gpu) {
  if (!stream) return machine().streams[gpu];
  demand(!stream->destroyed, "a call on a destroyed stream");
  return stream;
}

int record(CUevent_st* event, Stream stream) {
  demand(event->gpu == stream->gpu, "an event on another GPU's stream");
  demand(!stream->capture, "an event that a capture swallows");
  if (machine().crashed[event->gpu]) return crash;
  event->stream = stream;
  event->behind = stream->work.size();
  return 0;
}

int query(CUevent_st* event) {
  mayWait();
  if (machine().crashed[event->gpu]) return crash;
  return event->stream && event->stream->done < event->behind ? notReady : 0;
}

void synchronize(int gpu) {
  while (machine().hung) std::this_thread::yield();
  LOCKED;
  for (auto stream : machine().streams) {
    demand(!stream->capture, "a wait for the device during a capture");
    if (stream->gpu == gpu) finish(stream);
  }
}

void mayWait() {
  constexpr int relaxed = 2;
  for (auto stream : machine().streams) {
    demand(!stream->capture || captureMode() == relaxed, "a call that breaks a capture");
  }
}

}  // namespace fake
