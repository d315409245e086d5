// Owning handles of the CUDA runtime's objects.
#pragma once

#include <cuda_runtime_api.h>
#include <nvtx3/nvToolsExt.h>

#include <iostream>
#include <memory>
#include <type_traits>

#include "common/check.h"

namespace trtstack::cuda {

// For calls in destructors, which cannot throw. The runtime may already be gone at process exit.
inline void report(cudaError_t status, const char* what) {
  if (status == cudaSuccess || status == cudaErrorCudartUnloading) return;
  cudaGetLastError();
  std::cerr << "trtstack: CUDA failed while " << what << ": " << cudaGetErrorString(status) << '\n';
}

template <class Pointer, cudaError_t (*kDestroy)(Pointer)>
struct Destroy {
  void operator()(Pointer object) const { report(kDestroy(object), "releasing an object"); }
};

template <class Pointer, cudaError_t (*kDestroy)(Pointer)>
using Handle = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroy<Pointer, kDestroy>>;

using Stream = Handle<cudaStream_t, cudaStreamDestroy>;
using Event = Handle<cudaEvent_t, cudaEventDestroy>;
using Graph = Handle<cudaGraph_t, cudaGraphDestroy>;
using ExecutableGraph = Handle<cudaGraphExec_t, cudaGraphExecDestroy>;

inline Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
}

inline Event make_event(unsigned flags = cudaEventDisableTiming) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return Event(event);
}

inline int current_card() {
  int card = 0;
  check(cudaGetDevice(&card), "finding the current device");
  return card;
}

inline int attribute_of(int card, cudaDeviceAttr name) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, card), "reading the device's properties");
  return value;
}

// A named span on a profiler's timeline.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name) { nvtxRangePushA(name); }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() { nvtxRangePop(); }
};

}  // namespace trtstack::cuda
