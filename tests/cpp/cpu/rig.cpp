#include "cpp/cpu/rig.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "backends/cpu/cpu_device.h"
#include "backends/cpu/kernels/kernel_set.h"
#include "backends/cpu/number_formats.h"

namespace trtstack::testing {

KernelChoice::KernelChoice(const std::string& name) {
  setenv("TRTSTACK_CPU_KERNELS", name.c_str(), 1);
}

KernelChoice::~KernelChoice() { unsetenv("TRTSTACK_CPU_KERNELS"); }

KernelChoice each_kernel_set() {
  std::string name;
  for (const cpu::KernelSet* set : cpu::supported_kernel_sets()) {
    SUBCASE(set->name) { name = set->name; }
  }
  return KernelChoice(name);
}

std::vector<float> random_floats(std::size_t count, unsigned seed, float deviation) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

bool same_bits(std::span<const float> a, std::span<const float> b) {
  return std::ranges::equal(std::as_bytes(a), std::as_bytes(b));
}

double worst_error(std::span<const float> actual, std::span<const double> expected) {
  REQUIRE(actual.size() == expected.size());
  double worst = 0;
  double largest = 1e-30;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double error = std::abs(actual[i] - expected[i]);
    if (std::isnan(error)) return INFINITY;
    worst = std::max(worst, error);
    largest = std::max(largest, std::abs(expected[i]));
  }
  return worst / largest;
}

float rounded_to(DataType type, float value) {
  if (type == DataType::kFloat16) return static_cast<float>(cpu::Float16(value));
  if (type == DataType::kBFloat16) return static_cast<float>(cpu::BFloat16(value));
  if (type == DataType::kFloat8E4M3) return static_cast<float>(cpu::Float8(value));
  return value;
}

Batch batch_of(int count) {
  Batch batch{.tokens = Tokens(count), .slices = {{.num_tokens = count}}};
  batch.output_rows.resize(count);
  std::iota(batch.output_rows.begin(), batch.output_rows.end(), 0);
  return batch;
}

Rig::Rig(int threads) : device_(cpu::open_device({.num_threads = threads})) {}

Value Rig::value(int width, Rows rows) {
  const Value placed{.rows = rows, .width = width, .offset = plan.arena_bytes_per_row};
  plan.arena_bytes_per_row += sizeof(float) * width;
  return placed;
}

Value Rig::logits(int vocab_size, int padding) {
  plan.vocab_size = vocab_size;
  plan.logits_width = vocab_size + padding;
  return {.rows = Rows::kOutputs, .width = plan.logits_width};
}

std::byte* Rig::allocate_nans(std::size_t bytes) {
  std::byte* data = buffers_.emplace_back(device_->allocate(bytes, "a test")).get();
  std::memset(data, 0xFF, bytes);
  return data;
}

void Rig::bind(int num_blocks, int tokens_per_block) {
  const int max_outputs = plan.logits_width < 1000 ? kMaxRows : 4;
  memory_.constants = device_->load_constants(constants_);
  memory_.arena_rows = kMaxRows;
  memory_.arena = allocate_nans(kMaxRows * plan.arena_bytes_per_row);
  memory_.logits =
      reinterpret_cast<float*>(allocate_nans(sizeof(float) * max_outputs * plan.logits_width));
  for (const KvGroup& group : plan.kv_groups) {
    const std::size_t block_bytes = group.bytes_per_token() * tokens_per_block;
    memory_.kv_pools.push_back({allocate_nans(block_bytes * (num_blocks + 1)), num_blocks});
  }
  kernels_ =
      device_->bind(plan, {kMaxRows, kMaxRows, max_outputs, kMaxRows, tokens_per_block}, memory_);
}

void Rig::write(const Value& value, std::span<const float> rows) {
  std::ranges::copy(rows, memory_.address<float>(value));
}

std::vector<float> Rig::read(const Value& value, int num_rows) const {
  const float* rows = memory_.address<float>(value);
  return {rows, rows + num_rows * value.width};
}

StepResult Rig::run(const Batch& batch) {
  device_->submit(batch, kernels_);
  return device_->collect();
}

}  // namespace trtstack::testing
