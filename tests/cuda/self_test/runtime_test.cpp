// The emulated runtime takes every liberty that the real one may.
#include <doctest/doctest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <functional>
#include <vector>

#include "cuda/emulator/settings.h"
#include "cuda/support/device_array.h"
#include "probes.h"

namespace trtstack::cuda::test {
namespace {

void ok(cudaError_t status) { check(status, "testing"); }

struct Fixture {
  Fixture() {
    ok(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    ok(cudaMallocHost(reinterpret_cast<void**>(&pinned), sizeof(int)));
  }
  ~Fixture() {
    cudaFreeHost(pinned);
    cudaStreamDestroy(stream);
  }

  cudaError_t upload() const {
    return cudaMemcpyAsync(array.data(), pinned, sizeof(int), cudaMemcpyHostToDevice, stream);
  }

  DeviceArray<int> array{2};
  cudaStream_t stream = nullptr;
  int* pinned = nullptr;
};

}  // namespace

TEST_CASE_FIXTURE(Fixture, "memory starts poisoned") {
  CHECK(array.download() == std::vector{-1, -1});
  CHECK(*pinned == -1);
}

TEST_CASE_FIXTURE(Fixture, "the host cannot dereference device memory") {
  array.upload({1, 2});
  const pid_t child = fork();
  if (child == 0) {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    std::signal(SIGSEGV, SIG_DFL);
    _exit(*static_cast<volatile int*>(array.data()));
  }
  int status = 0;
  waitpid(child, &status, 0);
  CHECK((WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV));
}

TEST_CASE_FIXTURE(Fixture, "a staging buffer is read only when the stream is waited for") {
  *pinned = 1;
  ok(upload());
  *pinned = 2;
  CHECK(array.download()[0] == 2);
}

TEST_CASE_FIXTURE(Fixture, "waiting for an event runs nothing that follows it") {
  cudaEvent_t event = nullptr;
  ok(cudaEventCreate(&event));
  store(pinned, 0, 1, stream);
  ok(cudaEventRecord(event, stream));
  store(pinned, 0, 2, stream);
  CHECK(*pinned == -1);
  ok(cudaEventSynchronize(event));
  CHECK(*pinned == 1);
  ok(cudaEventDestroy(event));
}

TEST_CASE_FIXTURE(Fixture, "a stream follows another only if it is told to") {
  cudaEvent_t event = nullptr;
  ok(cudaEventCreate(&event));
  store(pinned, 0, 1, nullptr);
  ok(cudaEventRecord(event, nullptr));
  ok(cudaStreamSynchronize(stream));
  CHECK(*pinned == -1);
  ok(cudaStreamWaitEvent(stream, event));
  ok(cudaStreamSynchronize(stream));
  CHECK(*pinned == 1);
  ok(cudaEventDestroy(event));
}

TEST_CASE_FIXTURE(Fixture, "a graph replays its arguments, and reads memory afresh") {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  ok(upload());
  store(array.data(), 1, 7, stream);
  ok(cudaStreamEndCapture(stream, &graph));
  ok(cudaGraphInstantiate(&executable, graph, 0));
  ok(cudaGraphDestroy(graph));
  CHECK(array.download() == std::vector{-1, -1});
  for (const int value : {1, 2}) {
    array.fill_bytes(0);
    *pinned = value;
    ok(cudaGraphLaunch(executable, stream));
    CHECK(array.download() == std::vector{value, 7});
  }
  ok(cudaGraphExecDestroy(executable));
}

TEST_CASE_FIXTURE(Fixture, "a wait or an allocation ruins a capture") {
  void* memory = nullptr;
  const std::vector<std::function<cudaError_t()>> offences = {
      [&] { return cudaStreamSynchronize(stream); },
      [&] { return cudaDeviceSynchronize(); },
      [&] { return cudaMalloc(&memory, 1); },
      [&] { return cudaMemcpy(array.data(), pinned, 4, cudaMemcpyHostToDevice); },
  };
  for (const auto& offence : offences) {
    cudaGraph_t graph = nullptr;
    ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    CHECK(offence() == cudaErrorStreamCaptureUnsupported);
    CHECK(cudaStreamEndCapture(stream, &graph) == cudaErrorStreamCaptureInvalidated);
  }
}

TEST_CASE_FIXTURE(Fixture, "a copy must match its direction and its allocation") {
  CHECK(cudaMemcpy(array.data(), pinned, 4, cudaMemcpyDeviceToHost) == cudaErrorInvalidValue);
  CHECK(cudaMemcpy(array.data(), pinned, 8, cudaMemcpyHostToDevice) == cudaErrorIllegalAddress);
}

TEST_CASE("an array of more than 2^31 elements costs only what is touched") {
  constexpr std::int64_t kLast = (std::int64_t{1} << 31) + 5;
  DeviceArray<int> huge(kLast + 1);
  CHECK(huge.download(kLast, 1)[0] == -1);
  huge.fill_bytes(0);
  store(huge.data(), kLast, 9, nullptr);
  CHECK(huge.download(kLast - 1, 2) == std::vector{0, 9});
  CHECK(huge.download(kLast / 2, 1)[0] == 0);
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  CHECK(usage.ru_maxrss < 1 << 20);  // in kilobytes
}

TEST_CASE("the machine can lack a driver, or memory") {
  emulator::Settings machine = emulator::settings();
  std::size_t free = 0;
  std::size_t total = 0;
  ok(cudaMemGetInfo(&free, &total));
  machine.memory_bytes = total - free + 1000;
  const emulator::ScopedSettings small(machine);
  const DeviceArray<char> most(600);
  CHECK_THROWS_WITH(DeviceArray<char>(600), doctest::Contains("out of memory"));

  machine.driver_version = 0;
  const emulator::ScopedSettings no_driver(machine);
  int devices = 0;
  CHECK(cudaGetDeviceCount(&devices) == cudaErrorInsufficientDriver);
}

}  // namespace trtstack::cuda::test
