// Streams, events and graphs.
#include <chrono>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "cuda/emulator/api.h"
#include "cuda/emulator/settings.h"
#include "cuda/emulator/stream.h"

using namespace trtstack::emulator;

// CUDA's handles point at these.
struct CUevent_st {
  using Time = std::optional<std::chrono::steady_clock::time_point>;

  bool is_timed = false;
  std::shared_ptr<Time> time;  // of the latest record: the host's, once the stream has got there
  std::optional<Point> point;
  int device = current_device();
};

struct CUgraph_st {
  std::vector<Operation> operations;
};

struct CUgraphExec_st {
  std::vector<Operation> operations;
  int device = current_device();
  bool is_uploaded = false;
};

namespace {

auto& live_handles = *new std::set<const void*>;  // outlives static destructors

template <typename Object>
Object* create(Object object) {
  auto* handle = new Object(std::move(object));
  live_handles.insert(handle);
  return handle;
}

template <typename Object>
Object& live(Object* handle) {
  if (!live_handles.contains(handle)) throw Error(cudaErrorInvalidResourceHandle, "no such handle");
  return *handle;
}

template <typename Object>
cudaError_t destroy(Object* handle) {
  return api_call(
      [&] {
        live_handles.erase(&live(handle));
        delete handle;
      },
      /*needs_device=*/false);
}

// The first to ask finds the work unfinished, and the next finds it done if it can be.
void query(const Point& point) {
  forbid_during_capture("a query");
  if (point.stream->finished >= point.count) return;
  if (!run_towards(point)) let_others_call();
  throw Error(cudaErrorNotReady, "device not ready");
}

void upload(CUgraphExec_st& graph, cudaStream_t stream) {
  require_same_device(graph.device, stream);
  if (!graph.is_uploaded) forbid_during_collective("uploading a graph");
  graph.is_uploaded = true;
}

}  // namespace

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return api_call([&] { *stream = create_stream((flags & cudaStreamNonBlocking) == 0); });
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return api_call([&] { destroy_stream(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return api_call([&] {
    forbid_during_capture("a synchronization");
    run_to(end_of(stream));
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return api_call([&] { query(end_of(stream)); });
}

cudaError_t cudaDeviceSynchronize() {
  return api_call([] {
    forbid_during_capture("a synchronization");
    run_all_streams(/*of_every_device=*/false);
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return api_call(
      [&] { *event = create(CUevent_st{.is_timed = (flags & cudaEventDisableTiming) == 0}); });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return destroy(event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return api_call([&] {
    require_same_device(live(event).device, stream);
    event->point = end_of(stream);
    if (!event->is_timed) return;
    event->time = std::make_shared<CUevent_st::Time>();
    submit(stream, [time = event->time] { *time = std::chrono::steady_clock::now(); });
    event->point = end_of(stream);
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return api_call([&] {
    const auto time_of = [](cudaEvent_t event) {
      if (!live(event).time) throw Error(cudaErrorInvalidResourceHandle, "the event has no time");
      const CUevent_st::Time time = *event->time;
      if (!time) throw Error(cudaErrorNotReady, "device not ready");
      return *time;
    };
    *milliseconds = std::chrono::duration<float, std::milli>(time_of(end) - time_of(start)).count();
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return api_call([&] {
    forbid_during_capture("a synchronization");
    if (live(event).point) run_to(*event->point);
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return api_call([&] {
    if (live(event).point) query(*event->point);
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return api_call([&] {
    end_of(stream);  // refuses a captured stream
    if (live(event).point) submit(stream, *event->point);
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return api_call([&] {
    if (stream == nullptr) {
      throw Error(cudaErrorStreamCaptureUnsupported, "the default stream cannot be captured");
    }
    std::optional<Capture>& capture = find_stream(stream)->capture;
    if (capture) throw Error(cudaErrorIllegalState, "the stream is already being captured");
    capture = Capture{.thread = std::this_thread::get_id(),
                      .binds_all_threads = mode == cudaStreamCaptureModeGlobal};
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return api_call([&] {
    *graph = nullptr;
    std::optional<Capture> capture = std::exchange(find_stream(stream)->capture, std::nullopt);
    if (!capture) throw Error(cudaErrorIllegalState, "the stream is not being captured");
    if (capture->invalidated) {
      throw Error(cudaErrorStreamCaptureInvalidated, "an earlier error ended the capture");
    }
    *graph = create(CUgraph_st{std::move(capture->operations)});
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long flags) {
  return api_call([&] {
    if (flags != 0) throw Error(cudaErrorNotSupported, "graph flags are not emulated");
    *executable = create(CUgraphExec_st{live(graph).operations});
  });
}

cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
  return api_call([&] { upload(live(executable), stream); });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return api_call([&] {
    upload(live(executable), stream);
    for (const Operation& operation : executable->operations) submit(stream, operation);
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy(graph); }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return destroy(executable); }
