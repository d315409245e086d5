#include "runtime/ranks/tower_runner.h"

#include <algorithm>

#include "runtime/ranks/patches.h"
#include "runtime/ranks/step_sizing.h"

namespace trtstack {
namespace {

// In multiplications. Only products count, and of a mixture only the experts that a token takes.
double work_of(const Operation& operation, double tokens, double outputs) {
  const auto size = [](const Weight& weight) { return 1.0 * weight.rows * weight.columns; };
  if (const auto* op = std::get_if<LinearOp>(&operation.op)) {
    return size(op->weight) * (op->input.rows == Rows::kTokens ? tokens : outputs);
  }
  if (const auto* op = std::get_if<ExpertsOp>(&operation.op);
      op != nullptr && !op->experts.empty()) {
    return (size(op->experts.front().gate_up) + size(op->experts.front().down)) * op->top_k *
           tokens;
  }
  const auto* attention = std::get_if<EncoderAttentionOp>(&operation.op);
  return attention != nullptr ? 2 * tokens * tokens * attention->output.width : 0;
}

double work_of_a_step(const Plan& plan, const StepLimits& limits) {
  double work = 1;
  for (const Operation& each : plan.operations) work += work_of(each, limits.max_tokens, 1);
  return work;
}

TowerInfo describe_tower(const Plan& decoder) {
  const Tower& tower = decoder.vision->tower.value();
  const bool is_bounded = tower.table_kind == PositionTable::kAxes;
  return {.token_size = tower.patch_size * tower.merge_size,
          .max_tokens = tower.max_tokens,
          .max_side = is_bounded ? tower.table_side / tower.merge_size : tower.max_tokens,
          .width = decoder.image_width,
          .token = tower.token,
          .is_two_way = lookahead_of(decoder) > 0,
          .has_axes = has_rope_axes(decoder)};
}

}  // namespace

TowerRunner::TowerRunner(const Engine& engine, const StepLimits& decoder_limits,
                         const std::byte* constants, std::unique_ptr<Device> device)
    : plan_(*engine.plans.front().vision),
      info_(describe_tower(engine.plans.front())),
      step_work_(work_of_a_step(engine.plans.front(), decoder_limits)),
      device_(std::move(device)) {
  const Tower& tower = plan_.tower.value();
  const auto stored = engine.files.front().constants.subspan(tower.table.offset, tower.table.size);
  table_.resize(stored.size() / sizeof(float));
  std::ranges::copy(stored, std::as_writable_bytes(std::span(table_)).begin());

  const StepLimits limits = tower_limits(tower, decoder_limits);
  memory_.constants = constants;
  memory_.arena_rows = arena_rows(limits);
  arena_ = device_->allocate(memory_.arena_rows * plan_.arena_bytes_per_row,
                             "the vision tower (build with a smaller --max-image-tokens)");
  memory_.arena = arena_.get();
  kernels_ = device_->bind(plan_, limits, memory_);
  info_.identity = device_->kv_identity();
}

void TowerRunner::begin(const Image& image) {
  batch_ = batch_of_patches(plan_, table_, image);
  next_ = 0;
}

std::optional<std::vector<float>> TowerRunner::advance(double& turn) {
  const auto patches = static_cast<double>(batch_.tokens.size());
  const auto tokens = static_cast<double>(batch_.output_rows.size());
  // It stops only after products, which leave no part of their work to the next operation.
  const std::size_t first = next_;
  while (next_ < kernels_.size() && turn > 0) {
    turn -= work_of(plan_.operations[next_++], patches, tokens) / step_work_;
  }
  device_->submit(batch_, std::span(kernels_).subspan(first, next_ - first));
  device_->collect();

  const auto reads_image = [](const Operation& operation) {
    return std::holds_alternative<ImageInputOp>(operation.op);
  };
  if (std::ranges::none_of(std::span(plan_.operations).subspan(next_), reads_image)) {
    batch_.image_runs.clear();  // so that later turns do not upload it
  }
  if (next_ < kernels_.size()) return std::nullopt;
  return read_features();
}

std::vector<float> TowerRunner::read_features() {
  const std::size_t tokens = batch_.output_rows.size();
  std::vector<float> features(tokens * info_.width);
  std::size_t column = 0;
  for (const Value& value : plan_.features) {
    std::vector<float> part(tokens * value.width);
    device_->read_memory(memory_.address<std::byte>(value),
                         std::as_writable_bytes(std::span(part)));
    for (std::size_t token = 0; token < tokens; ++token) {
      std::copy_n(&part[token * value.width], value.width, &features[token * info_.width + column]);
    }
    column += value.width;
  }
  return features;
}

}  // namespace trtstack
