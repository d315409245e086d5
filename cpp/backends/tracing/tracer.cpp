#include "backends/tracing/tracer.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "backends/open_devices.h"
#include "runtime/ranks/plan_runner.h"
#include "support/arithmetic.h"
#include "support/message.h"

namespace trtstack {
namespace {

std::size_t index_of_operation(const Plan& plan, const std::string& name) {
  if (plan.target != "cpu" || plan.world_size > 1) {
    throw std::invalid_argument("hidden states can be read only from a cpu engine of one rank");
  }
  const auto found = std::ranges::find(plan.operations, name, &Operation::name);
  if (found == plan.operations.end()) {
    throw std::invalid_argument(message("the engine has no operation '", name, "'"));
  }
  return found - plan.operations.begin();
}

// What a runner takes on trust from the executor.
void check_traced(const Batch& batch, const RunnerInfo& info) {
  const auto is_token = [&](TokenId token) { return token >= 0 && token < info.vocab_size; };
  bool fits = !batch.slices.empty() && std::ssize(batch.slices) <= info.max_slices &&
              std::ssize(batch.tokens) <= info.max_tokens &&
              std::ranges::all_of(batch.tokens, is_token);
  for (std::size_t group = 0; group < info.kv_pools.size(); ++group) {
    fits = fits && std::ranges::max(batch.block_tables[group]) < info.kv_pools[group].num_blocks;
  }
  for (const StateRun& run : batch.state_runs) fits &= run.destination < info.state_pool.size();
  if (!fits) throw std::invalid_argument("the step exceeds the engine's limits or its vocabulary");
}

}  // namespace

Tracer::Tracer(const std::filesystem::path& engine_dir, const ExecutorConfig& config,
               const std::vector<std::string>& operations) {
  Engine engine = open_engine(engine_dir);
  std::vector<std::size_t> watched;
  watched.reserve(operations.size());
  for (const std::string& name : operations) {
    watched.push_back(index_of_operation(engine.plans.front(), name));
  }
  std::vector<std::unique_ptr<Device>> devices = open_devices(engine, config);
  runner_ = std::make_unique<PlanRunner>(std::move(engine), std::move(devices), config);
  step_.values.resize(watched.size());
  runner_->for_each_rank([&](Rank& rank) {
    for (std::size_t i = 0; i < watched.size(); ++i) {
      const Value value = operands_of(rank.plan().operations[watched[i]]).outputs.back();
      rank.run_after(watched[i], [this, i, value, rows = rank.memory().address<float>(value)] {
        const auto& listed = value.rows == Rows::kTokens ? batch_.tokens : batch_.output_rows;
        step_.values[i].assign(rows, rows + listed.size() * value.width);
      });
    }
  });
}

Tracer::~Tracer() = default;

TracedStep Tracer::step(const std::vector<TracedSlice>& slices, float temperature,
                        std::uint64_t seed) {
  batch_ = make_batch(slices, {.temperature = temperature, .seed = seed});
  runner_->submit(batch_);
  step_.drawn.clear();
  for (const SampledToken& sample : runner_->collect().samples) step_.drawn.push_back(sample.token);
  return step_;
}

// The prompt's last token has a step of its own, as when a sequence decodes.
std::pair<Tokens, std::vector<float>> Tracer::guess(const Tokens& prompt, std::int32_t depth) {
  const RunnerInfo& info = runner_->info();
  const auto last = static_cast<std::int32_t>(prompt.size()) - 1;
  if (!info.draft_head || info.draft_head->max_guessers == 0 || last < 1 || depth < 1 ||
      depth > info.draft_head->max_depth ||
      last + std::max(depth, info.draft_head->block_size) >= info.max_seq_len) {
    throw std::invalid_argument("the engine has no draft head that can guess so far from there");
  }
  batch_ = make_batch({{0, 0, {prompt.begin(), prompt.end() - 1}}}, {});
  batch_.links = {{.num_tokens = last, .next_token = prompt.back()}};
  runner_->submit(batch_);
  runner_->collect();
  batch_ = make_batch({{0, last, {prompt.back()}}}, {});
  batch_.links = {{.num_tokens = 1, .first_sample = 0, .guesser = 0}};
  batch_.guess_samples = batch_.samples;
  batch_.guess_depth = depth;
  runner_->submit(batch_);
  const StepResult result = runner_->collect();
  Tokens tokens{result.samples.front().token};
  for (const SampledToken& guess : result.guesses) tokens.push_back(guess.token);

  std::vector<float> logits(info.vocab_size);
  const std::ptrdiff_t row = info.draft_head->block_size > 0 ? depth - 1 : 0;
  runner_->for_each_rank([&](const Rank& rank) {
    const Plan& plan = rank.plan();
    rank.device().read_memory(
        reinterpret_cast<const std::byte*>(rank.memory().logits + row * plan.logits_width),
        std::as_writable_bytes(std::span(logits).subspan(plan.first_logit, plan.num_logits)));
  });
  return {tokens, logits};
}

// Each slot has its own stretch of every pool.
Batch Tracer::make_batch(const std::vector<TracedSlice>& slices, const SampleSpec& sampling) const {
  const RunnerInfo& info = runner_->info();
  const std::int32_t num_blocks = ceil_div(info.max_seq_len, info.tokens_per_block);
  Batch batch;
  batch.block_tables.resize(info.kv_pools.size());
  for (const auto& [slot, start, tokens] : slices) {
    const auto index = static_cast<std::int32_t>(batch.slices.size());
    const auto first = static_cast<std::int32_t>(batch.tokens.size());
    const auto size = static_cast<std::int32_t>(tokens.size());
    if (slot < 0 || slot >= info.max_slices || start < 0 || size == 0 ||
        start > info.max_seq_len - size) {
      throw std::invalid_argument("a slice is empty, or lies beyond max_batch_size or max_seq_len");
    }
    batch.slices.push_back({first, size, start, index * num_blocks});
    batch.tokens.insert(batch.tokens.end(), tokens.begin(), tokens.end());
    for (std::vector<BlockId>& table : batch.block_tables) {
      for (std::int32_t i = 0; i < num_blocks; ++i) table.push_back(slot * num_blocks + i);
    }
    if (info.state_pool.size() > 0) {
      batch.state_runs.push_back({first, size, start == 0 ? kNoState : slot, slot});
    }
    batch.output_rows.push_back(first + size - 1);
    SampleSpec& spec = batch.samples.emplace_back(sampling);
    spec.output = index;
    spec.position = start + size;
    spec.seed += mix_bits(slot);
  }
  check_traced(batch, info);
  return batch;
}

}  // namespace trtstack
