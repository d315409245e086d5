#include "backends/cuda/ceilings.h"

#include <algorithm>
#include <limits>

#include "backends/cuda/step_timer.h"
#include "ceiling_probes/probes.h"
#include "common/device_properties.h"

namespace trtstack::cuda {
namespace {

// A probe's work doubles until it lasts this long, so that its launch hardly counts.
constexpr double kLongEnoughSeconds = 4e-3;
constexpr int kTrials = 3;
constexpr int kMostRounds = 1U << 24U;
constexpr std::size_t kLeastBytes = std::size_t{1} << 16U;
constexpr std::size_t kMostBytes = std::size_t{2} << 30U;

// Whether mma.sync reaches FP8 tensor cores, which have twice the 16-bit rate. For sm_100 and its
// kin, which do have them, nvcc widens the operands to float16.
bool multiplies_fp8_natively(int sm) { return sm == 89 || sm / 10 == 12; }

template <class Enqueue>
double fastest_seconds(cudaStream_t stream, const Enqueue& enqueue) {
  StepTimer timer(stream);
  timer.mark();
  for (int trial = 0; trial < kTrials; ++trial) {
    enqueue();
    timer.mark();
  }
  const StepTimes times = timer.read(0);
  std::int64_t fastest = std::numeric_limits<std::int64_t>::max();
  for (int trial = 0; trial < kTrials; ++trial) {
    fastest = std::min(fastest, times[trial + 1] - times[trial]);
  }
  return 1e-9 * static_cast<double>(fastest);
}

double bytes_per_second(Allocator& allocator, void* sink, cudaStream_t stream) {
  const std::size_t most = std::min(kMostBytes, allocator.free_bytes() / 2);
  for (std::size_t bytes = kLeastBytes;; bytes *= 2) {
    const DeviceBuffer buffer = allocator.device(bytes, "measuring the memory's bandwidth");
    check(cudaMemsetAsync(buffer.get(), 0x5A, bytes, stream), "filling a buffer");
    const double seconds =
        fastest_seconds(stream, [&] { launch_read_probe(buffer.get(), bytes, sink, stream); });
    if (seconds >= kLongEnoughSeconds || 2 * bytes > most) {
      return static_cast<double>(bytes) / seconds;
    }
  }
}

double operations_per_second(ProductProbe* probe, void* sink, cudaStream_t stream) {
  for (int rounds = 1;; rounds *= 2) {
    double operations = 0;
    const double seconds =
        fastest_seconds(stream, [&] { operations = probe(rounds, sink, stream); });
    if (seconds >= kLongEnoughSeconds || rounds == kMostRounds) return operations / seconds;
  }
}

}  // namespace

Ceilings probe_ceilings(Allocator& allocator, cudaStream_t stream) {
  const DeviceBuffer sink = allocator.device(kProbeSinkBytes, "measuring the card");
  const ProductProbes probes = product_probes();
  const double floats = operations_per_second(probes.sixteen_bit, sink.get(), stream);
  const double assumed =
      multiplies_fp8_natively(current_device_properties().sm) ? 2 * floats : floats;
  return {.bytes_read = bytes_per_second(allocator, sink.get(), stream),
          .float_operations = floats,
          .eight_bit_operations = probes.fp8 != nullptr
                                      ? operations_per_second(probes.fp8, sink.get(), stream)
                                      : assumed};
}

}  // namespace trtstack::cuda
