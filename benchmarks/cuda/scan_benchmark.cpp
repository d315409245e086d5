// Times one Gated DeltaNet layer's scan: 32 heads of 128 x 128 in 16 groups, as in Qwen3.5-35B-A3B.
#include <cstdio>
#include <numeric>
#include <vector>

#include "random_fill.h"
#include "recurrent/scan.h"
#include "timing.h"

namespace trtstack::cuda::benchmark {
namespace {

using test::DeviceArray;

constexpr int kGroups = 16;
constexpr int kHeads = 32;
constexpr int kWidth = kHeads * 128;
constexpr std::size_t kStateFloats = std::size_t{kScanKeySize} * kWidth;
constexpr int kCalls = 8;  // each has its own states, as layers do

double microseconds(int slices, int tokens_each) {
  const int tokens = slices * tokens_each;
  const auto rows = [&](int width) { return std::max<std::size_t>(tokens, 512) * width; };
  DeviceArray<std::uint8_t> qkv(2 * rows(2 * kGroups * kScanKeySize + kWidth));
  fill_random<__nv_bfloat16>(qkv, 1);
  const DeviceArray rates(test::random_normal<float>(rows(2 * kHeads), 2, 1));
  const DeviceArray by_head(std::vector<float>(kHeads, -2));
  const DeviceArray<std::uint16_t> output(rows(kWidth));
  const DeviceArray states(std::vector<float>(kStateFloats * kCalls * slices));

  std::vector<StateRun> runs(slices);
  for (int i = 0; i < slices; ++i) runs[i] = {i * tokens_each, tokens_each, i, i};
  std::vector<std::int32_t> firsts(slices + 1);
  std::iota(firsts.begin(), firsts.end(), 0);
  const DeviceArray device_runs(runs);
  const DeviceArray device_firsts(firsts);
  ScanArguments arguments{.type = HalfType::kBFloat16,
                          .num_groups = kGroups,
                          .num_heads = kHeads,
                          .value_size = kWidth / kHeads,
                          .norm_epsilon = 1e-6F,
                          .log_decay = by_head.data(),
                          .step_bias = by_head.data(),
                          .qkv = qkv.data(),
                          .rates = rates.data(),
                          .rate_stride = 2 * kHeads,
                          .output = output.data(),
                          .step = {tokens, slices, device_firsts.data(), device_runs.data()}};
  return microseconds_per_call(kCalls, [&](cudaStream_t stream, int call) {
    arguments.state = {states.data() + call * kStateFloats, kCalls * kStateFloats};
    launch_scan(arguments, stream);
  });
}

void run(bool full) {
  if (full) {
    for (const auto& [slices, tokens] : {std::pair{1, 1}, {16, 1}, {16, 4}, {1, 2048}, {64, 128}}) {
      std::printf("%4d x %4d tokens: %8.1f us\n", slices, tokens, microseconds(slices, tokens));
    }
  }
  constexpr double kPublishedChunked = 840;  // on an H100
  report_goal("scan, prefill of 5 x 2048", microseconds(5, 2048), kPublishedChunked,
              2 * kPublishedChunked, "us");
  const double peak = peak_bytes_per_second() / 1e9;
  const double bytes = 2.0 * 64 * kStateFloats * sizeof(float);
  report_goal("scan, decode of 64", bytes / microseconds(64, 1) / 1e3, peak, 0.7 * peak, "GB/s");
}

}  // namespace
}  // namespace trtstack::cuda::benchmark

int main(int count, char** arguments) {
  namespace benchmark = trtstack::cuda::benchmark;
  return benchmark::run_with_options(count, arguments, benchmark::run);
}
