// Runs a few operations on a real CPU device, with values that a test writes and reads itself.
#pragma once

#include <doctest/doctest.h>

#include <cstdint>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "runtime/ranks/device.h"

namespace trtstack::testing {

// Sets TRTSTACK_CPU_KERNELS for as long as it lives.
class KernelChoice {
 public:
  explicit KernelChoice(const std::string& name);
  KernelChoice(const KernelChoice&) = delete;
  ~KernelChoice();
};

// Runs the rest of the test case once with each kernel set of this processor.
KernelChoice each_kernel_set();

std::vector<float> random_floats(std::size_t count, unsigned seed, float deviation = 1);
bool same_bits(std::span<const float> a, std::span<const float> b);
// The largest difference, relative to the largest expected magnitude. Infinite if either has a NaN.
double worst_error(std::span<const float> actual, std::span<const double> expected);
// `value` as a float32, float16 or bfloat16 holds it.
float rounded_to(DataType type, float value);

// One sequence of `count` tokens, each of which is an output row.
Batch batch_of(int count);

class Rig {
 public:
  static constexpr int kMaxRows = 768;

  explicit Rig(int threads = 1);

  template <class T>
  Constant constant(const std::vector<T>& values, DataType dtype = DataType::kFloat32) {
    const auto bytes = std::as_bytes(std::span(values));
    const Constant placed{dtype, constants_.size(), bytes.size()};
    constants_.insert(constants_.end(), bytes.begin(), bytes.end());
    constants_.resize(constants_.size() + kAlignment - constants_.size() % kAlignment);
    return placed;
  }
  Value value(int width, Rows rows = Rows::kTokens);
  Value logits(int vocab_size, int padding = 0);

  // Binds `plan`. All its memory starts out as NaN.
  void bind(int num_blocks = 0, int tokens_per_block = 16);
  void write(const Value& value, std::span<const float> rows);
  std::vector<float> read(const Value& value, int num_rows) const;
  StepResult run(const Batch& batch);

  Plan plan{.vocab_size = 1, .logits_width = 1};

 private:
  std::byte* allocate_nans(std::size_t bytes);

  std::unique_ptr<Device> device_;
  std::vector<std::byte> constants_;
  std::vector<DeviceBuffer> buffers_;
  MemoryMap memory_;
  std::vector<Kernel> kernels_;
};

}  // namespace trtstack::testing
