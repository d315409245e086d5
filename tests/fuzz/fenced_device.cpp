#include "fenced_device.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

namespace trtstack {
namespace {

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
    for_each_field<Constant>(plan.operations, [this](const Constant& each, FieldUse /*use*/) {
      allow(constants_, each.offset, each.size);
    });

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
