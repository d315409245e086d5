// Streams run nothing until someone waits, and then only what that wait covers. So a missing wait
// or a staging buffer that is reused too soon gives a wrong result, every time.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <variant>
#include <vector>

#include "cuda/emulator/block.h"
#include "cuda/emulator/error.h"

namespace trtstack::emulator {

struct Stream;

// The moment at which a stream has run its first `count` operations.
struct Point {
  std::shared_ptr<Stream> stream;
  std::uint64_t count = 0;
};

// Work that streams of several devices do together. A stream that has reached it tries again and
// again, until it is over. Waiting for it also runs the other streams as far as their own meetings.
struct Meeting {
  std::function<bool()> is_over;
};

// After this, a wait for other threads is taken for a deadlock.
inline constexpr std::chrono::seconds kLongestWait{60};

// A kernel, a copy or fill, a wait for another stream, or a meeting.
using Operation = std::variant<Kernel, std::function<void()>, Point, Meeting>;

struct Capture {
  std::thread::id thread;
  bool binds_all_threads = false;
  bool invalidated = false;
  std::vector<Operation> operations;
};

struct Stream {
  int device = 0;                         // the default stream is that of device 0 alone
  bool waits_for_default_stream = false;  // and the default stream for it
  std::deque<Operation> pending;
  std::uint64_t finished = 0;
  std::optional<Capture> capture;
};

cudaStream_t create_stream(bool waits_for_default_stream);
void destroy_stream(cudaStream_t handle);
std::shared_ptr<Stream> find_stream(cudaStream_t handle);
void require_same_device(int device, cudaStream_t handle);

// Adds to the stream, or to its capture.
void submit(cudaStream_t handle, Operation operation);

// The end of all that a wait for this stream would cover.
Point end_of(cudaStream_t handle);

// These throw a kernel's fault, which then stays as the device's.
void run_to(const Point& point);
bool run_towards(const Point& point);  // false, with no wait, if it needs another thread's call
void run_all_streams(bool of_every_device);

// Invalidates each capture that forbids `action` on this thread, and throws if there was one.
void forbid_during_capture(const char* action);

// Throws if the current device has a collective to finish. On a real card, `action` may wait for
// that while it keeps the other ranks from launching their part.
void forbid_during_collective(const char* action);

// As on a real card, every call on the current device fails once one of its kernels has.
std::optional<Error>& device_fault();

}  // namespace trtstack::emulator
