#include "nccl.h"

#include <thread>

using namespace fake;

namespace {

constexpr int systemError = 2, invalidArgument = 4, inProgress = 7;

// It lasts for a call that reads or changes a communicator's registrations.
struct Inside {
  ncclComm* comm;

  explicit Inside(ncclComm* comm) : comm(comm) {
    demand(!comm->gone, "a call on a communicator that has gone");
    demand(comm->pollsLeft == 0 || comm->revoked, "a call before the last one has ended");
    demand(!comm->inUse.exchange(true), "two threads in one communicator");
    std::this_thread::sleep_for(std::chrono::microseconds(50));  // This gives a race the time to show.
  }
  ~Inside() { comm->inUse = false; }
};

struct Operation {
  ncclComm* comm;
  void *send, *receive;
  size_t size;
  Stream stream;
};

thread_local int depth = 0;
thread_local bool failed = false;
thread_local std::vector<Operation> enqueued;

bool isRegistered(ncclComm* comm, void* buffer, size_t size) {
  auto start = reinterpret_cast<uintptr_t>(buffer);
  return std::ranges::any_of(comm->registered, [&](auto& range) { return range.first <= start && start + size <= range.first + range.second; });
}

void run(const Operation& op) {
  Inside inside(op.comm);
  while (op.comm->launchesBlock && !op.comm->revoked) op.comm->blocked = true;
  op.comm->launches.push_back({op.send, op.receive, isRegistered(op.comm, op.send, op.size), isRegistered(op.comm, op.receive, 2 * op.size)});
  if (op.stream) launch(op.stream, op.receive);
}

int end(ncclComm* comm, const char* call) {
  Inside inside(comm);
  demand(comm->registered.empty(), "a communicator ends with registrations");
  comm->calls.push_back(call);
  return comm->gone = true, 0;
}

}  // namespace

extern "C" {

int ncclGetVersion(int* out) { return *out = machine().ncclVersion, 0; }
const char* ncclGetErrorString(int) { return "a fake error"; }
const char* ncclGetLastError(ncclComm*) { return ""; }
int ncclCommCount(ncclComm*, int* out) { return *out = 2, 0; }
int ncclCommUserRank(ncclComm*, int* out) { return *out = 0, 0; }
int ncclCommCuDevice(ncclComm* comm, int* out) { return *out = comm->gpu, 0; }
int ncclCommFinalize(ncclComm* comm) { return Inside(comm).comm->calls.push_back("finalize"), 0; }
int ncclCommDestroy(ncclComm* comm) { return end(comm, "destroy"); }
int ncclCommAbort(ncclComm* comm) { return end(comm, "abort"); }
int ncclGroupStart() { return depth++, 0; }

int ncclCommGetAsyncError(ncclComm* comm, int* out) {
  demand(!comm->nonblocking || !comm->polled.exchange(true), "two threads ask for a non-blocking communicator's state");
  std::this_thread::yield();
  *out = comm->pollsLeft > 0 && --comm->pollsLeft > 0 ? inProgress : 0;
  return comm->polled = false, 0;
}

int ncclCommRevoke(ncclComm* comm, int) {
  LOCKED;
  comm->calls.push_back("revoke");
  for (auto stream : machine().streams) finish(stream);
  return comm->revoked = true, 0;
}

int ncclCommRegister(ncclComm* comm, void* start, size_t size, void** handle) {
  Inside inside(comm);
  if (comm->refusesRegistrations) return systemError;
  LOCKED;
  demand(mappingOf(start) && mappingOf(start)->size == size, "a registration of other than one mapping");
  demand(comm->registered.emplace(reinterpret_cast<uintptr_t>(start), size).second, "a second registration");
  machine().registered.insert(reinterpret_cast<uintptr_t>(start));
  return *handle = start, 0;
}

int ncclCommDeregister(ncclComm* comm, void* handle) {
  Inside inside(comm);
  LOCKED;
  demand(comm->registered.erase(reinterpret_cast<uintptr_t>(handle)), "a deregistration of an unknown handle");
  machine().registered.extract(reinterpret_cast<uintptr_t>(handle));
  comm->calls.push_back("deregister");
  return 0;
}

int ncclCommWindowRegister(ncclComm* comm, void* start, size_t, void** window, int) {
  return Inside(comm).comm->windows.insert(*window = start), 0;
}

int ncclCommWindowDeregister(ncclComm* comm, void* window) {
  demand(mappingOf(window), "a window outlasts its memory");
  return Inside(comm).comm->windows.erase(window), 0;
}

int ncclGroupEnd() {
  if (--depth > 0) return 0;
  auto due = std::exchange(enqueued, {});
  if (std::exchange(failed, false)) return invalidArgument;
  for (auto& op : due) run(op);
  if (due.empty() || !due[0].comm->nonblocking) return 0;
  return due[0].comm->pollsLeft = due[0].comm->pollsPerLaunch, inProgress;
}

int ncclAllGather(void* send, void* receive, size_t size, int, ncclComm* comm, Stream stream) {
  ncclGroupStart();
  enqueued.push_back({Inside(comm).comm, send, receive, size, stream});
  return ncclGroupEnd();
}

// Only a call without a communicator is expected.
int ncclSend(void*, size_t, int, int, ncclComm*, Stream) { return failed = depth > 0, invalidArgument; }

#define UNUSED(name) \
  int name() { return systemError; }
UNUSED(ncclAllReduce)
UNUSED(ncclBroadcast)
UNUSED(ncclCommInitRankConfig)
UNUSED(ncclGetUniqueId)
UNUSED(ncclRecv)
UNUSED(ncclRedOpCreatePreMulSum)
UNUSED(ncclRedOpDestroy)
UNUSED(ncclReduce)
UNUSED(ncclReduceScatter)
}
