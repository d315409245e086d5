#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpp/cpu/rig.h"

namespace trtstack::testing {
namespace {

// A device with no operations, whose one row of logits the test sets.
struct Logits {
  explicit Logits(const std::vector<float>& row) : rig(2) {
    const Value logits = rig.logits(static_cast<int>(row.size()), 3);
    rig.bind();
    rig.write(logits, row);
  }

  StepResult sample(std::vector<SampleSpec> specs) {
    batch.samples = std::move(specs);
    return rig.run(batch);
  }
  SampledToken sample_one(const SampleSpec& spec) { return sample({spec}).samples[0]; }

  // The tokens drawn with seeds 0 to count - 1.
  std::vector<int> draw(SampleSpec spec, int count) {
    std::vector<SampleSpec> specs;
    for (spec.seed = 0; spec.seed < static_cast<unsigned>(count); ++spec.seed)
      specs.push_back(spec);
    std::vector<int> tokens;
    for (const SampledToken& sampled : sample(specs).samples) tokens.push_back(sampled.token);
    return tokens;
  }

  Rig rig;
  Batch batch = batch_of(1);
};

std::vector<int> best_first(const std::vector<float>& row) {
  std::vector<int> order(row.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return row[a] > row[b]; });
  return order;
}

// The specification's cuts, by a full sort in float64.
std::vector<int> kept_tokens(const std::vector<float>& row, const SampleSpec& spec) {
  std::vector<int> kept = best_first(row);
  const double best = row[kept[0]];
  const auto weight = [&](int token) { return std::exp((row[token] - best) / spec.temperature); };
  const auto keep_down_to = [&](int last) {
    std::erase_if(kept, [&](int token) { return row[token] < row[last]; });
  };
  if (spec.top_k > 0 && spec.top_k < std::ssize(kept)) keep_down_to(kept[spec.top_k - 1]);
  if (spec.top_p < 1) {
    double needed = 0;
    for (const int token : kept) needed += spec.top_p * weight(token);
    keep_down_to(
        *std::ranges::find_if(kept, [&](int token) { return (needed -= weight(token)) <= 0; }));
  }
  std::erase_if(kept, [&](int token) { return weight(token) < spec.min_p; });
  return kept;
}

TEST_CASE("draws equal those of the specification followed step by step") {
  const KernelChoice kernels = each_kernel_set();
  std::vector<float> row = random_floats(1237, 1, 2);
  for (std::size_t i = 0; i < row.size(); i += 2) row[i] = std::round(row[i] * 2) / 2;  // ties
  row[5] = -INFINITY;
  Logits logits(row);
  for (SampleSpec spec : std::vector<SampleSpec>{
           {.temperature = 1},
           {.temperature = 50, .top_k = 7},
           {.temperature = 1, .top_k = 1237},
           {.temperature = 9, .top_k = 1100},
           {.temperature = 0.7F, .top_p = 0.9F},
           {.temperature = 1000, .top_p = 0.02F},
           {.temperature = 1, .top_p = 1e-20F},
           {.temperature = 2, .top_k = 40, .top_p = 0.5F},
           {.temperature = 1.5F, .min_p = 0.2F},
           {.temperature = 3, .top_k = 300, .top_p = 0.8F, .min_p = 0.3F, .position = 11}}) {
    INFO(spec.temperature, " ", spec.top_k, " ", spec.top_p, " ", spec.min_p);
    const std::vector<int> kept = kept_tokens(row, spec);
    std::vector<int> expected;
    for (spec.seed = 0; spec.seed < 200; ++spec.seed) {
      expected.push_back(std::ranges::max(kept, {}, [&](int token) {
        return static_cast<double>(row[token]) / spec.temperature +
               gumbel_noise(noise_key(spec), token);
      }));
    }
    CHECK(logits.draw(spec, 200) == expected);
  }
}

TEST_CASE("draws follow the softmax") {
  const KernelChoice kernels = each_kernel_set();
  constexpr int kDraws = 20000;
  const std::vector<float> row = random_floats(20, 3);
  const std::vector<int> tokens = Logits(row).draw({.temperature = 0.8F}, kDraws);
  double total = 0;
  for (const float logit : row) total += std::exp(logit / 0.8);
  double chi_squared = 0;
  for (int token = 0; token < 20; ++token) {
    const double expected = kDraws * std::exp(row[token] / 0.8) / total;
    chi_squared += std::pow(std::ranges::count(tokens, token) - expected, 2) / expected;
  }
  CHECK(chi_squared < 43.8);  // the 99.9th percentile for 19 degrees of freedom
}

TEST_CASE("greedy ties go to the lowest id, and cuts keep equal logits together") {
  const KernelChoice kernels = each_kernel_set();
  std::vector<float> row(200, 0);
  row[70] = row[131] = row[199] = 1;
  Logits logits(row);
  CHECK(logits.sample_one({}).token == 70);
  for (const SampleSpec& spec : {SampleSpec{.temperature = 1, .top_k = 1},
                                 {.temperature = 1, .top_p = 0.001F},
                                 {.temperature = 1, .min_p = 1},
                                 {.temperature = 1e-44F}}) {
    std::vector<int> tokens = logits.draw(spec, 50);
    std::ranges::sort(tokens);
    tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
    CHECK(tokens == std::vector{70, 131, 199});
  }
}

TEST_CASE("log-probabilities come from the row before any adjustment") {
  const KernelChoice kernels = each_kernel_set();
  std::vector<float> row = random_floats(50257, 2, 3);
  row[50256] = row[9] = 14;
  double total = 0;
  for (const double logit : row) total += std::exp(logit);
  const auto log_prob = [&](int token) {
    return doctest::Approx(row[token] - std::log(total)).epsilon(1e-6);
  };
  Logits logits(row);
  logits.batch.adjustments = {{.token = 100, .bias = 99}};
  const StepResult result = logits.sample(
      {{.temperature = 0.5F, .num_adjustments = 1, .want_log_prob = true, .num_alternatives = 2},
       {.given_token = 3, .want_log_prob = true, .num_alternatives = kMaxAlternatives}});
  CHECK(result.samples[0].token == 100);
  CHECK(result.samples[0].log_prob == log_prob(100));
  CHECK(result.samples[1].token == 3);
  CHECK(result.samples[1].log_prob == log_prob(3));
  REQUIRE(result.alternatives.size() == 2 + kMaxAlternatives);
  const std::vector<int> order = best_first(row);
  for (int i = 0; i < 2 + kMaxAlternatives; ++i) {
    const int token = order[i < 2 ? i : i - 2];
    CHECK(result.alternatives[i].token == token);
    CHECK(result.alternatives[i].log_prob == log_prob(token));
  }
}

TEST_CASE("penalties, bans and masks apply to their own sample alone") {
  const KernelChoice kernels = each_kernel_set();
  std::vector<float> row(40, -1);
  row[33] = 4;
  row[2] = 3;
  Logits logits(row);
  logits.batch.tokens = {33};
  logits.batch.adjustments = {{.token = 33, .in_prompt = true},
                              {.token = 33, .times_generated = 1},
                              {.token = 33, .bias = -INFINITY}};
  logits.batch.masks = {0, 0, 0, 1U << 7U};
  const auto greedy = [&](const SampleSpec& spec) { return logits.sample_one(spec).token; };

  CHECK(greedy({.repetition_penalty = 2, .num_adjustments = 1}) == 2);
  CHECK(greedy({.presence_penalty = 2, .num_adjustments = 1}) == 33);
  CHECK(greedy({.presence_penalty = 2, .count_input_token = true}) == 2);
  SampleSpec counted{.frequency_penalty = 0.6F, .first_adjustment = 1, .num_adjustments = 1};
  CHECK(greedy(counted) == 33);
  counted.count_input_token = true;
  CHECK(greedy(counted) == 2);
  CHECK(greedy({.first_adjustment = 2, .num_adjustments = 1}) == 2);
  CHECK(greedy({.temperature = 1, .top_k = 5, .top_p = 0.9F, .first_mask_word = 2}) == 39);
  CHECK(logits.sample_one({.first_mask_word = 0}).status == SampleStatus::kNoTokenAllowed);
  CHECK(greedy({}) == 33);
}

TEST_CASE("a NaN or an infinity anywhere in the row fails the sample") {
  const KernelChoice kernels = each_kernel_set();
  for (const float bad : {NAN, -NAN, INFINITY}) {
    for (const int place : {0, 13, 20}) {
      std::vector<float> row = random_floats(21, 1);
      row[place] = bad;
      const SampledToken sampled = Logits(row).sample_one({.given_token = 4});
      CHECK(sampled.status == SampleStatus::kNonFiniteLogits);
      CHECK(sampled.token == 0);
    }
  }
}

}  // namespace
}  // namespace trtstack::testing
