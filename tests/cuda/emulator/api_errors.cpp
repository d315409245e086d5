#include <chrono>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "cuda/emulator/api.h"
#include "cuda/emulator/settings.h"
#include "cuda/emulator/stream.h"

namespace trtstack::emulator {
namespace {

std::mutex runtime_mutex;
thread_local cudaError_t unread_status = cudaSuccess;
thread_local cudaError_t described_status = cudaSuccess;
thread_local std::string description;
thread_local int threads_device = 0;

// Holds the runtime's lock, and makes the thread's device the current one meanwhile.
class Turn {
 public:
  Turn() { current_device() = threads_device; }
  ~Turn() { threads_device = current_device(); }

 private:
  std::scoped_lock<std::mutex> lock_{runtime_mutex};
};

cudaError_t report(cudaError_t status, const char* text) {
  if (status != cudaErrorNotReady) unread_status = status;
  described_status = status;
  description = text;
  return status;
}

void require_working_device() {
  if (settings().driver_version / 1000 < CUDART_VERSION / 1000) {
    throw Error(cudaErrorInsufficientDriver,
                "CUDA driver version is insufficient for CUDA runtime version");
  }
  if (settings().devices == 0) throw Error(cudaErrorNoDevice, "no CUDA-capable device is detected");
  if (device_fault()) throw *device_fault();
}

}  // namespace

cudaError_t api_call(const std::function<void()>& body, bool needs_device) {
  const Turn turn;
  try {
    if (needs_device) require_working_device();
    body();
    return cudaSuccess;
  } catch (const Error& error) {
    return report(error.status, error.what());
  } catch (const std::exception& error) {
    return report(cudaErrorUnknown, error.what());
  }
}

void let_others_call() {
  const int device = current_device();
  runtime_mutex.unlock();
  std::this_thread::sleep_for(std::chrono::microseconds(100));
  runtime_mutex.lock();
  current_device() = device;
}

void clear_fault() {
  const Turn turn;
  device_fault().reset();
  unread_status = cudaSuccess;
}

}  // namespace trtstack::emulator

using namespace trtstack::emulator;

cudaError_t cudaGetLastError() { return std::exchange(unread_status, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return unread_status; }

const char* cudaGetErrorString(cudaError_t error) {
  const bool described = error != cudaSuccess && error == described_status;
  return described ? description.c_str() : cudaGetErrorName(error);
}

const char* cudaGetErrorName(cudaError_t error) {
#define TRTSTACK_NAME(status) \
  if (error == (status)) return #status
  TRTSTACK_NAME(cudaSuccess);
  TRTSTACK_NAME(cudaErrorIllegalAddress);
  TRTSTACK_NAME(cudaErrorIllegalState);
  TRTSTACK_NAME(cudaErrorInsufficientDriver);
  TRTSTACK_NAME(cudaErrorInvalidConfiguration);
  TRTSTACK_NAME(cudaErrorInvalidDevice);
  TRTSTACK_NAME(cudaErrorInvalidResourceHandle);
  TRTSTACK_NAME(cudaErrorInvalidValue);
  TRTSTACK_NAME(cudaErrorLaunchFailure);
  TRTSTACK_NAME(cudaErrorMemoryAllocation);
  TRTSTACK_NAME(cudaErrorMisalignedAddress);
  TRTSTACK_NAME(cudaErrorNoDevice);
  TRTSTACK_NAME(cudaErrorNoKernelImageForDevice);
  TRTSTACK_NAME(cudaErrorNotReady);
  TRTSTACK_NAME(cudaErrorNotSupported);
  TRTSTACK_NAME(cudaErrorStreamCaptureImplicit);
  TRTSTACK_NAME(cudaErrorStreamCaptureInvalidated);
  TRTSTACK_NAME(cudaErrorStreamCaptureUnsupported);
#undef TRTSTACK_NAME
  return "cudaErrorUnknown";
}
