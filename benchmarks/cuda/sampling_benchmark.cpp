// Times the sampler on Llama 3's vocabulary.
#include <cstdio>
#include <string>
#include <utility>
#include <vector>

#include "cuda/support/data.h"
#include "cuda/support/device_array.h"
#include "sampling/sampling.h"
#include "timing.h"

namespace trtstack::cuda::benchmark {
namespace {

using test::DeviceArray;

constexpr int kVocabSize = 128256;
constexpr int kMaxRows = 2048;

// Like a model's: a broad bulk, and a few dozen tokens that hold most of the mass.
DeviceArray<float> make_logits() {
  std::vector<float> row = test::random_normal<float>(kVocabSize, 1, 2);
  float logit = 20;
  for (const int token : test::random_integers<int>(40, 2, 0, kVocabSize - 1)) {
    row[token] = logit -= 0.3F;
  }
  DeviceArray<float> logits(std::size_t{kMaxRows} * kVocabSize);
  for (std::size_t i = 0; i < kMaxRows; ++i) logits.upload(row, i * kVocabSize);
  return logits;
}

double microseconds(const DeviceArray<float>& logits, SampleSpec spec, int rows) {
  std::vector<SampleSpec> specs;
  std::vector<std::int32_t> firsts;
  for (spec.output = 0; spec.output < rows; ++spec.output, ++spec.seed) {
    specs.push_back(spec);
    firsts.push_back(spec.output * spec.num_alternatives);
  }
  const DeviceArray device_specs(specs);
  const DeviceArray device_firsts(firsts);
  const DeviceArray<SampledToken> results(rows);
  const DeviceArray<Alternative> alternatives(static_cast<std::size_t>(rows) * kMaxAlternatives);
  const DeviceArray<char> workspace(sampling_workspace_bytes(rows, kVocabSize));
  const SamplingArguments arguments = {
      .logits = logits.data(),
      .row_stride = kVocabSize,
      .vocab_size = kVocabSize,
      .specs = device_specs.data(),
      .num_samples = rows,
      .first_alternatives = device_firsts.data(),
      .results = results.data(),
      .alternatives = alternatives.data(),
      .workspace = workspace.data(),
  };
  // A few rows stay in the L2 cache, as they do after the product that writes them.
  return microseconds_per_call(10, [&](cudaStream_t stream, int) { sample(arguments, stream); });
}

void run() {
  const DeviceArray<float> logits = make_logits();
  const std::vector<std::pair<const char*, SampleSpec>> settings = {
      {"greedy", {}},
      {"temperature 1", {.temperature = 1}},
      {"top_k 50", {.temperature = 1, .top_k = 50}},
      {"temperature 0.6, top_p 0.9", {.temperature = 0.6F, .top_p = 0.9F}},
      {"temperature 10, top_p 0.9", {.temperature = 10, .top_p = 0.9F}},
      {"greedy, 5 alternatives", {.want_log_prob = true, .num_alternatives = 5}},
  };
  std::printf("%-30s%10s%10s%10s\n", "microseconds for rows:", "1", "64", "2048");
  for (const auto& [name, spec] : settings) {
    std::printf("%-30s", name);
    for (const int rows : {1, 64, kMaxRows})
      std::printf("%10.1f", microseconds(logits, spec, rows));
    std::printf("\n");
  }
  const double peak = peak_bytes_per_second() / 1e9;
  const double row_bytes = kVocabSize * sizeof(float);
  report_goal("greedy sampling, 1 row", microseconds(logits, {}, 1), row_bytes / peak / 1e3, 10,
              "us");
  report_goal("greedy sampling, 2048 rows",
              kMaxRows * row_bytes / microseconds(logits, {}, kMaxRows) / 1e3, peak, 0.8 * peak,
              "GB/s");
}

}  // namespace
}  // namespace trtstack::cuda::benchmark

int main() { trtstack::cuda::benchmark::run(); }
