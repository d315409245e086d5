#include "cuda/emulator/stream.h"

#include <map>
#include <utility>

#include "cuda/emulator/memory.h"

namespace trtstack::emulator {
namespace {

// Outlives static destructors. The default stream's handle is null.
auto& streams =
    *new std::map<cudaStream_t, std::shared_ptr<Stream>>{{nullptr, std::make_shared<Stream>()}};
std::uintptr_t last_handle = 0x100;
std::uint32_t chain = 1;

Point last_point(const std::shared_ptr<Stream>& stream) {
  return {stream, stream->finished + stream->pending.size()};
}

// Makes the stream wait for those that it is implicitly ordered after.
void add_implicit_waits(cudaStream_t handle) {
  Stream& stream = *find_stream(handle);
  for (const auto& [other_handle, other] : streams) {
    const bool ordered = handle == nullptr
                             ? other->waits_for_default_stream
                             : other_handle == nullptr && stream.waits_for_default_stream;
    if (ordered && other->capture) {
      other->capture->invalidated = true;
      throw Error(cudaErrorStreamCaptureImplicit, "the default stream is used during a capture");
    }
    if (ordered && !other->pending.empty()) stream.pending.emplace_back(last_point(other));
  }
}

void advance(const Point& point) {
  Stream& stream = *point.stream;
  while (stream.finished < point.count) {
    const Operation operation = std::move(stream.pending.front());
    stream.pending.pop_front();
    ++stream.finished;
    if (const auto* kernel = std::get_if<Kernel>(&operation)) {
      run_kernel(*kernel, chain);
    } else if (const auto* other = std::get_if<Point>(&operation)) {
      advance(*other);
    } else {
      std::get<std::function<void()>>(operation)();
      ++chain;
    }
  }
}

void drop_pending_work() {
  for (const auto& [handle, stream] : streams) {
    stream->finished += stream->pending.size();
    stream->pending.clear();
  }
}

}  // namespace

cudaStream_t create_stream(bool waits_for_default_stream) {
  auto* handle = reinterpret_cast<cudaStream_t>(++last_handle);
  streams[handle] = std::make_shared<Stream>();
  streams[handle]->waits_for_default_stream = waits_for_default_stream;
  return handle;
}

void destroy_stream(cudaStream_t handle) {
  if (handle == nullptr) throw Error(cudaErrorInvalidResourceHandle, "not a stream of one's own");
  const Point end = last_point(find_stream(handle));
  streams.erase(handle);
  run_to(end);
}

std::shared_ptr<Stream> find_stream(cudaStream_t handle) {
  const auto found = streams.find(handle);
  if (found == streams.end()) throw Error(cudaErrorInvalidResourceHandle, "no such stream");
  return found->second;
}

void submit(cudaStream_t handle, Operation operation) {
  Stream& stream = *find_stream(handle);
  if (!stream.capture) {
    add_implicit_waits(handle);
    stream.pending.push_back(std::move(operation));
  } else if (stream.capture->invalidated) {
    throw Error(cudaErrorStreamCaptureInvalidated, "an earlier error ended the capture");
  } else {
    stream.capture->operations.push_back(std::move(operation));
  }
}

Point end_of(cudaStream_t handle) {
  const std::shared_ptr<Stream> stream = find_stream(handle);
  if (stream->capture) {
    stream->capture->invalidated = true;
    throw Error(cudaErrorStreamCaptureUnsupported, "a wait or an event in a captured stream");
  }
  add_implicit_waits(handle);
  return last_point(stream);
}

void run_to(const Point& point) {
  if (point.stream->finished >= point.count) return;
  const DeviceMemoryAccess access;
  try {
    advance(point);
  } catch (const Error& error) {
    device_fault() = error;
    drop_pending_work();
    throw;
  }
  if (point.stream->pending.empty()) ++chain;
}

void run_all_streams() {
  for (const auto& [handle, stream] : streams) run_to(last_point(stream));
}

void forbid_during_capture(const char* action) {
  bool forbidden = false;
  for (const auto& [handle, stream] : streams) {
    std::optional<Capture>& capture = stream->capture;
    if (capture && (capture->binds_all_threads || capture->thread == std::this_thread::get_id())) {
      capture->invalidated = true;
      forbidden = true;
    }
  }
  if (forbidden) throw Error(cudaErrorStreamCaptureUnsupported, action, " during a capture");
}

std::optional<Error>& device_fault() {
  static auto& fault = *new std::optional<Error>;
  return fault;
}

}  // namespace trtstack::emulator
