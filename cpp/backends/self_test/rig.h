// Runs a case on one kind of device, step by step.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <vector>

#include "backends/self_test/adapters.h"
#include "backends/self_test/random_plan.h"
#include "runtime/ranks/adapter_packing.h"
#include "runtime/ranks/device.h"
#include "runtime/ranks/rank_threads.h"
#include "support/arithmetic.h"

namespace trtstack::self_test {

using OpenRank = std::function<std::unique_ptr<Device>(int rank, int world_size)>;

struct Output {
  Value value;
  Bytes bytes;  // [rows, value.width]

  std::size_t row_bytes() const { return bytes_of(value.dtype, value.width); }
  std::size_t num_rows() const { return bytes.size() / row_bytes(); }
  std::span<const std::byte> row(std::size_t index) const {
    return std::span(bytes).subspan(index * row_bytes(), row_bytes());
  }
};

struct Results {
  std::vector<Output> outputs;  // of each rank in turn
  std::vector<SampledToken> samples;
  std::vector<Alternative> alternatives;
};

class Rig {
 public:
  Rig(const Case& test, Side side, const StepLimits& limits, std::int32_t num_blocks,
      const OpenRank& open)
      : test_(test), limits_(limits), group_(test.ranks), threads_(group_) {
    for (int rank = 0; rank < test.ranks; ++rank) {
      ranks_.push_back(std::make_unique<Rank>(make_plan(test, side, rank), open(rank, test.ranks)));
      plans_.push_back(ranks_.back()->made.plan);
    }
    try {
      threads_.run([&](int rank) { load(rank, num_blocks); });
    } catch (...) {
      close();
      throw;
    }
  }

  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): run() passes on only what its job throws
  ~Rig() { close(); }

  // The inputs and the logits come from `seed`. Input rows repeat after `period`.
  Results run(const Batch& batch, std::uint64_t seed, std::size_t period) {
    Results results;
    const std::size_t outputs_each = ranks_.front()->made.outputs.size();
    results.outputs.resize(outputs_each * ranks_.size());
    threads_.run([&](int rank) { write_inputs(rank, batch, seed, period); });
    threads_.run([&](int rank) { ranks_[rank]->device->submit(batch, ranks_[rank]->kernels); });
    threads_.run([&](int rank) {
      const auto& [made, device, buffers, memory, kernels] = *ranks_[rank];
      const StepResult step = device->collect();
      if (rank == 0) {
        results.samples.assign(step.samples.begin(), step.samples.end());
        results.alternatives.assign(step.alternatives.begin(), step.alternatives.end());
      }
      for (std::size_t i = 0; i < outputs_each; ++i) {
        Output& output = results.outputs[rank * outputs_each + i];
        output.value = made.outputs[i];
        const bool of_tokens = output.value.rows == Rows::kTokens;
        output.bytes.resize(output.row_bytes() *
                            (of_tokens ? batch.tokens : batch.output_rows).size());
        device->read_memory(memory.address<std::byte>(output.value), output.bytes);
      }
    });
    return results;
  }

 private:
  static constexpr std::string_view kPurpose = "the self-test";
  static constexpr float kIndices = 40;  // a selection's are below this

  // Of about unit variance, and exact in the type that the GPU takes them in.
  static std::vector<float> random_inputs(const Case& test, std::size_t count, Random& random) {
    if (test.only<IndexerOp>() != nullptr) {  // exact scores, so that no pick is a close call
      std::vector<float> values(count);
      for (float& value : values) value = static_cast<float>(random.below(7) - 3);
      return values;
    }
    const auto* product = std::get_if<LinearOp>(&test.operations.front().op);
    if (product != nullptr && product->weight.activations == ActivationFormat::kFloat4Blocks) {
      return exact_in_fp4(count, random);
    }
    const auto* experts = test.only<ExpertsOp>();
    if (!(product != nullptr && rounds_to_fp8(product->weight)) &&
        !(experts != nullptr && rounds_to_fp8(experts->experts.front().gate_up))) {
      return rounded(test.type, random.uniform(count, -1.75F, 1.75F));
    }
    // Every block has some that saturate, so its scale is a power of two.
    std::vector<float> values = rounded(DataType::kFloat8E4M3, random.uniform(count, -600, 600));
    for (float& value : values) value *= 0x1p-8F;
    return values;
  }

  // Each member may refer to those above it.
  struct Rank {
    RandomPlan made;
    std::unique_ptr<Device> device;
    std::vector<DeviceBuffer> buffers;
    MemoryMap memory;
    std::vector<Kernel> kernels;
  };

  void load(int rank, std::int32_t num_blocks) {
    auto& [made, device, buffers, memory, kernels] = *ranks_[rank];
    const Plan& plan = plans_[rank];
    const auto allocate = [&](std::size_t bytes) {
      Rank& own = *ranks_[rank];
      return own.buffers.emplace_back(own.device->allocate(bytes, kPurpose)).get();
    };
    if (test_.ranks > 1) device->join({group_, rank, plans_}, limits_);
    std::byte* constants = allocate(made.constants.size() + kAlignment);
    device->write_memory(constants, made.constants);
    memory.constants = constants;
    memory.arena_rows =
        round_up<std::size_t>(std::max(limits_.max_tokens, limits_.max_outputs), kAlignment);
    memory.arena = allocate(memory.arena_rows * plan.arena_bytes_per_row);
    memory.logits =
        reinterpret_cast<float*>(allocate(sizeof(float) * limits_.max_outputs * plan.logits_width));
    for (const KvGroup& group : plan.kv_groups) {
      const std::size_t block_bytes = group.bytes_per_token() * limits_.tokens_per_block;
      memory.kv_pools.push_back({allocate(block_bytes * (num_blocks + 1)), num_blocks});
    }
    if (plan.state_bytes > 0) memory.states = allocate(plan.state_bytes * num_blocks);
    kernels = device->bind(plan, limits_, memory);
    device->warm_up(kernels);
    if (!test_.has_adapters) return;
    device->prepare_for_adapters();
    std::byte* place = memory.adapters = allocate(kAdapterPoolBytes);
    for (const Adapter& adapter : random_adapters(plan)) {
      device->write_adapter(place, pack_adapter(adapter, plan, device->adapter_format().value()));
      place += kAdapterSpacing * kAdapterAlignment;
    }
  }

  void close() {
    threads_.run([this](int rank) { ranks_[rank].reset(); });
  }

  void write_inputs(int rank, const Batch& batch, std::uint64_t seed, std::size_t period) {
    const auto& [made, device, buffers, memory, kernels] = *ranks_[rank];
    Random random(seed * test_.ranks + rank);
    const std::size_t rows = batch.tokens.size();
    for (const Value& value : made.inputs) {
      const std::size_t count = period * value.width;
      const Bytes distinct = encode(value.dtype, value.dtype == DataType::kInt32
                                                     ? random.uniform(count, 0, kIndices)
                                                     : random_inputs(test_, count, random));
      device->write_memory(memory.address<std::byte>(value),
                           repeated(distinct, rows * bytes_of(value.dtype, value.width)));
    }
    constexpr std::byte kNotANumber{0xFF};  // so that what is never written shows
    for (const Value& value : made.outputs) {
      device->write_memory(memory.address<std::byte>(value),
                           Bytes(rows * bytes_of(value.dtype, value.width), kNotANumber));
    }
    // A few stand far above the rest, as a model's do.
    std::vector<float> logits =
        random.uniform(batch.output_rows.size() * made.plan.logits_width, 0, 1);
    for (float& logit : logits) logit = -2 * std::log(logit + 1e-6F);
    device->write_memory(reinterpret_cast<std::byte*>(memory.logits), bytes_in(logits));
  }

  const Case& test_;
  StepLimits limits_;
  std::vector<Plan> plans_;
  RankGroup group_;
  RankThreads threads_;
  std::vector<std::unique_ptr<Rank>> ranks_;
};

}  // namespace trtstack::self_test
