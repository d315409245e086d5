#include "sampling/sampling.h"

#include <doctest/doctest.h>

#include <cmath>
#include <cstdint>
#include <ranges>
#include <vector>

#include "cuda/support/cards.h"
#include "cuda/support/data.h"
#include "cuda/support/device_array.h"
#include "sampling_reference.h"

namespace trtstack::cuda::test {
namespace {

constexpr int kLlamaVocab = 128256;

struct Outcome {
  std::vector<SampledToken> results;
  std::vector<Alternative> alternatives;

  [[nodiscard]] std::vector<int> tokens() const {
    std::vector<int> tokens;
    for (const SampledToken& result : results) tokens.push_back(result.token);
    return tokens;
  }
};

struct Step {
  [[nodiscard]] Outcome run(const std::vector<SampleSpec>& specs) const {
    const int vocab_size = static_cast<int>(rows[0].size());
    const std::int64_t stride = vocab_size + row_padding;
    DeviceArray<float> logits(stride * (rows.size() - 1) + vocab_size);
    for (std::size_t row = 0; row < rows.size(); ++row) logits.upload(rows[row], row * stride);
    std::vector<std::int32_t> firsts = {0};
    for (const SampleSpec& spec : specs) firsts.push_back(firsts.back() + spec.num_alternatives);

    const int num_samples = static_cast<int>(specs.size());
    const DeviceArray device_specs(specs);
    const DeviceArray device_adjustments(adjustments);
    const DeviceArray device_masks(masks);
    const DeviceArray tokens(std::vector{0, 0, input_token});
    const DeviceArray output_rows(std::vector{2});
    const DeviceArray device_firsts(firsts);
    const DeviceArray<SampledToken> results(specs.size());
    const DeviceArray<Alternative> alternatives(firsts.back());
    const DeviceArray<char> workspace(sampling_workspace_bytes(num_samples, vocab_size));
    sample({logits.data(), stride, vocab_size, device_specs.data(), num_samples,
            device_adjustments.data(), device_masks.data(), tokens.data(), output_rows.data(),
            device_firsts.data(), results.data(), alternatives.data(), workspace.data()},
           nullptr);
    return {results.download(), alternatives.download()};
  }

  std::vector<std::vector<float>> rows;
  std::int64_t row_padding = 0;
  std::vector<TokenAdjustment> adjustments;
  std::vector<std::uint32_t> masks;
  int input_token = 0;
};

// A seed that gives this token more noise than any other is likely to get.
std::uint64_t seed_favouring(int token, SampleSpec spec) {
  for (spec.seed = 0; gumbel_noise(noise_key(spec), token) < 13;) ++spec.seed;
  return spec.seed;
}

// Draws with a few plain seeds, and with seeds that favour the tokens on each side of the cut.
void check_draws(const Step& step, const std::vector<float>& adjusted, SampleSpec spec,
                 int plain_seeds) {
  INFO("temperature ", spec.temperature, ", top_k ", spec.top_k, ", top_p ", spec.top_p, ", min_p ",
       spec.min_p, ", vocabulary ", adjusted.size());
  const ReferenceSampler reference(adjusted, spec);
  std::vector<std::uint64_t> seeds(plain_seeds);
  std::iota(seeds.begin(), seeds.end(), 0);
  if (spec.temperature > 0 && reference.kept() < std::ssize(adjusted)) {
    seeds.push_back(seed_favouring(reference.token_at(reference.kept() - 1), spec));
    seeds.push_back(seed_favouring(reference.token_at(reference.kept()), spec));
  }
  std::vector<SampleSpec> specs;
  std::vector<int> expected;
  for (const std::uint64_t seed : seeds) {
    spec.seed = seed;
    specs.push_back(spec);
    expected.push_back(reference.draw(noise_key(spec)));
  }
  CHECK(step.run(specs).tokens() == expected);
}

const std::vector<SampleSpec> kSettings = {
    {},
    {.temperature = 0.8F, .position = 7},
    {.temperature = 1e-44F},
    {.temperature = 2, .top_k = 1},
    {.temperature = 2, .top_k = 50},
    {.temperature = 9, .top_k = 3000},
    {.temperature = 0.6F, .top_p = 0.9F},
    {.temperature = 20, .top_p = 0.4F},
    {.temperature = 1, .top_p = 1e-20F},
    {.temperature = 1, .min_p = 0.1F},
    {.temperature = 1, .min_p = 1},
    {.temperature = 4, .top_k = 200, .top_p = 0.7F},
    {.temperature = 2, .top_k = 2500, .top_p = 0.95F, .min_p = 0.2F},
};

TEST_CASE("draws and cuts match the reference") {
  for (const int vocab_size : {1, 33, 1024, 9001}) {
    const Step step{.rows = {random_normal<float>(vocab_size, vocab_size, 3)}};
    for (const SampleSpec& spec : kSettings) check_draws(step, step.rows[0], spec, 4);
  }
}

TEST_CASE("draws match the reference on a large vocabulary") {
  const Step step{.rows = {random_normal<float>(kLlamaVocab, 1, 3)}};
  for (const SampleSpec& spec : kSettings) {
    check_draws(step, step.rows[0], spec, is_emulated() ? 1 : 32);
  }
}

TEST_CASE("ties go to the lowest id, and cuts keep equal logits together") {
  Step step{.rows = {random_normal<float>(7000, 2)}};
  for (float& logit : step.rows[0]) logit = std::min(0.0F, std::round(logit));  // -0 among them
  for (const SampleSpec& spec : kSettings) check_draws(step, step.rows[0], spec, 2);
  const Outcome outcome = step.run({{.num_alternatives = 3}});
  for (int i = 0; i < 3; ++i) CHECK(outcome.alternatives[i].token == best_first(step.rows[0])[i]);
}

TEST_CASE("adjustments and masks come before the draw") {
  constexpr int kVocab = 5003;
  Step step{.rows = {random_normal<float>(kVocab, 3, 2)}};
  step.masks = random_integers<std::uint32_t>(1 + (kVocab + 31) / 32, 4, 0, 0xFFFFFFFF);
  const std::vector<int> kinds = random_integers<int>(kVocab, 5, 0, 9);
  step.adjustments = {{.token = 7, .bias = 99}};  // another sample's
  for (int token = 0; token < kVocab; ++token) {
    const int kind = kinds[token];
    const float bias = kind == 0 ? -INFINITY : static_cast<float>(kind - 2);
    if (kind < 6) step.adjustments.push_back({token, bias, kind % 3, kind == 3});
  }
  for (SampleSpec spec : kSettings) {
    spec.repetition_penalty = 1.3F;
    spec.presence_penalty = 0.4F;
    spec.frequency_penalty = -0.7F;
    spec.first_adjustment = spec.first_mask_word = 1;
    spec.num_adjustments = static_cast<int>(step.adjustments.size()) - 1;
    std::vector<float> adjusted = step.rows[0];
    for (const TokenAdjustment& adjustment : step.adjustments | std::views::drop(1)) {
      adjusted[adjustment.token] = adjust_logit(adjusted[adjustment.token], adjustment, spec);
    }
    for (int token = 0; token < kVocab; ++token) {
      if ((step.masks[1 + token / 32] >> token % 32 & 1U) == 0) adjusted[token] = -INFINITY;
    }
    check_draws(step, adjusted, spec, 3);
  }
}

TEST_CASE("a forwarded input token counts exactly once more") {
  Step step{.rows = {std::vector<float>(3000)}, .input_token = 2047};
  step.rows[0][2047] = 2.5F;
  step.adjustments = {{.token = 2047, .times_generated = 1}};
  const auto with = [](float penalty, int adjustments) {
    return SampleSpec{
        .frequency_penalty = penalty, .num_adjustments = adjustments, .count_input_token = true};
  };
  const Outcome outcome = step.run({with(2, 0), with(3, 0), with(1, 1), with(1.5F, 1)});
  CHECK(outcome.tokens() == std::vector{2047, 0, 2047, 0});
}

TEST_CASE("log-probabilities and alternatives come from the raw row") {
  for (const int vocab_size : {kMaxAlternatives, 50257, kLlamaVocab}) {
    Step step{.rows = {random_normal<float>(vocab_size, 6, 3)}};
    std::vector<float>& row = step.rows[0];
    row[5] = -INFINITY;
    row[9] = row[vocab_size - 1] = 15;
    step.adjustments = {{.token = 20, .bias = 99}};
    const Outcome outcome = step.run({
        {.temperature = 0.5F,
         .top_k = 4,
         .num_adjustments = 1,
         .want_log_prob = true,
         .num_alternatives = 2},
        {.given_token = 3, .want_log_prob = true, .num_alternatives = kMaxAlternatives},
    });
    const double normalizer = log_sum_exp(row);
    const auto check_token = [&](const auto& actual, int token) {
      CHECK(actual.token == token);
      CHECK((actual.log_prob == row[token] - normalizer ||
             std::abs(actual.log_prob - (row[token] - normalizer)) < 1e-5));
    };
    check_token(outcome.results[0], 20);
    check_token(outcome.results[1], 3);
    const std::vector<int> order = best_first(row);
    for (int i = 0; i < 2 + kMaxAlternatives; ++i) {
      check_token(outcome.alternatives[i], order[i < 2 ? i : i - 2]);
    }
  }
}

TEST_CASE("a bad row fails alone, and padding is skipped") {
  Step step{.rows = std::vector(3, random_normal<float>(2500, 7))};
  step.rows[1][2499] = NAN;
  step.rows[2][1024] = INFINITY;
  step.masks.resize(79);
  const std::vector<SampleSpec> specs = {
      {.output = 1, .want_log_prob = true, .num_alternatives = 1},
      {.output = 2, .given_token = 5},
      {.output = 0, .first_mask_word = 0},
      {.output = 0, .temperature = 1, .top_p = 0.5F, .first_mask_word = 0},
      {.output = -1, .first_mask_word = 1000},
      {.output = 0},
  };
  const Outcome outcome = step.run(specs);
  for (int i = 0; i < 4; ++i) {
    CHECK(outcome.results[i].token == 0);
    CHECK(outcome.results[i].status ==
          (i < 2 ? SampleStatus::kNonFiniteLogits : SampleStatus::kNoTokenAllowed));
  }
  CHECK(outcome.alternatives[0].token == 0);
  CHECK(outcome.results[5].status == SampleStatus::kOk);
  CHECK(outcome.results[5].token == best_first(step.rows[0])[0]);
}

TEST_CASE("a sample's bits depend on neither its neighbours nor its row's alignment") {
  const Step alone{.rows = {random_normal<float>(6000, 8, 3)}};
  const Step crowd{.rows = {random_normal<float>(6000, 9), alone.rows[0]}, .row_padding = 1};
  for_each_card({86, 90}, [&] {
    for (SampleSpec spec : kSettings) {
      spec.want_log_prob = true;
      spec.num_alternatives = 3;
      const Outcome expected = alone.run({spec});
      spec.output = 1;
      const Outcome actual = crowd.run({{.temperature = 1, .top_k = 9}, spec});
      CHECK(same_bits({actual.results[1]}, expected.results));
      CHECK(same_bits(actual.alternatives, expected.alternatives));
    }
  });
}

TEST_CASE("a row may lie past 2^31 elements") {
  const Step step{.rows = {random_normal<float>(100, 10), random_normal<float>(100, 11),
                           random_normal<float>(100, 12)},
                  .row_padding = 1 << 30};
  CHECK(step.run({{.output = 2}}).results[0].token == best_first(step.rows[2])[0]);
}

}  // namespace
}  // namespace trtstack::cuda::test
