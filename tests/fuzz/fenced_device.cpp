#include "fenced_device.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

namespace trtstack {
namespace {

struct ConstantList {
  std::vector<Constant> constants;

  template <class... Parts>
  void add_all(const Parts&... parts) {
    (add(parts), ...);
  }
  template <class Part>
  void add(const std::optional<Part>& part) {
    if (part) add(*part);
  }
  void add(const Constant& constant) { constants.push_back(constant); }
  void add(const Weight& w) {
    add_all(w.data, w.scales, w.zero_points, w.permutation, w.pre_quant_scale);
  }
  void add(const Rope& rope) { add(rope.inverse_frequencies); }
  void add(const QkNorm& norm) { add_all(norm.q_scale, norm.k_scale); }
  void add(const EmbeddingOp& op) { add_all(op.table, op.position_table); }
  void add(const NormOp& op) { add_all(op.scale, op.bias); }
  void add(const LinearOp& op) { add_all(op.weight, op.bias); }
  void add(const AttentionOp& op) { add_all(op.rope, op.qk_norm); }
  void add(const ExpertsOp& op) {
    for (const Expert& expert : op.experts) add_all(expert.gate_up, expert.down);
  }
  void add(const SelectRowsOp& /*op*/) {}
  void add(const AllReduceOp& /*op*/) {}
};

void forbid(std::span<const std::byte> area) {
  ASAN_POISON_MEMORY_REGION(area.data(), area.size());
}

void allow(std::span<const std::byte> area, std::size_t offset, std::size_t size) {
  if (offset > area.size() || size > area.size() - offset) {
    std::cerr << "an operand of a checked plan lies outside its memory\n";
    std::abort();
  }
  ASAN_UNPOISON_MEMORY_REGION(area.data() + offset, size);
}

class FencedDevice final : public Device {
 public:
  explicit FencedDevice(std::unique_ptr<Device> inner) : inner_(std::move(inner)) {}

  const std::byte* load_constants(std::span<const std::byte> constants) override {
    copy_ = inner_->allocate(constants.size(), "constants");
    std::ranges::copy(constants, copy_.get());
    constants_ = {copy_.get(), constants.size()};
    return inner_->load_constants(constants_);
  }

  std::vector<Kernel> bind(const Plan& plan, const StepLimits& limits,
                           const MemoryMap& memory) override {
    forbid(constants_);
    ConstantList named;
    for (const Operation& operation : plan.operations) {
      std::visit([&](const auto& op) { named.add(op); }, operation.op);
    }
    for (const Constant& each : named.constants) allow(constants_, each.offset, each.size);

    std::vector<Kernel> kernels = inner_->bind(plan, limits, memory);
    arena_ = {memory.arena, memory.arena_rows * plan.arena_bytes_per_row};
    for (std::size_t i = 0; i < kernels.size(); ++i) {
      kernels[i] = [this, &memory, kernel = kernels[i], &operation = plan.operations[i]] {
        allow_only(operands_of(operation), memory.arena_rows);
        kernel();
      };
    }
    return kernels;
  }

  void submit(const Batch& batch, std::span<const Kernel> kernels) override {
    batch_ = &batch;
    inner_->submit(batch, kernels);
  }

  std::int32_t max_steps_in_flight() const override { return inner_->max_steps_in_flight(); }
  MemoryUsage memory_usage() const override { return inner_->memory_usage(); }
  void join(const Membership& membership, const StepLimits& limits) override {
    inner_->join(membership, limits);
  }
  DeviceBuffer allocate(std::size_t bytes, std::string_view purpose) override {
    return inner_->allocate(bytes, purpose);
  }
  std::size_t free_memory() const override { return kFreeBytes; }
  std::size_t default_kv_bytes() const override { return kFreeBytes; }
  StepResult collect() override { return inner_->collect(); }
  std::string kv_identity() const override { return inner_->kv_identity(); }
  void read_block(std::int32_t group, BlockId block, std::span<std::byte> destination) override {
    inner_->read_block(group, block, destination);
  }
  void write_block(std::int32_t group, BlockId block, std::span<const std::byte> source) override {
    inner_->write_block(group, block, source);
  }

 private:
  static constexpr std::size_t kFreeBytes = std::size_t{32} << 20U;

  void allow_only(const Operands& operands, std::size_t arena_rows) const {
    forbid(arena_);
    for (const auto& values : {operands.inputs, operands.outputs}) {
      for (const Value& value : values) {
        if (!value.offset) continue;
        const std::size_t row_bytes = bytes_of(value.dtype, value.width);
        const std::size_t rows =
            value.rows == Rows::kTokens ? batch_->tokens.size() : batch_->output_rows.size();
        // The last row that any step may have, without running so many.
        allow(arena_, (*value.offset + row_bytes) * arena_rows, 0);
        allow(arena_, *value.offset * arena_rows, rows * row_bytes);
      }
    }
  }

  std::unique_ptr<Device> inner_;
  DeviceBuffer copy_;
  std::span<const std::byte> constants_;
  std::span<const std::byte> arena_;
  const Batch* batch_ = nullptr;
};

}  // namespace

std::unique_ptr<Device> fence(std::unique_ptr<Device> device) {
  return std::make_unique<FencedDevice>(std::move(device));
}

}  // namespace trtstack
