// What the bound operations of one device share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backends/cpu/adapted_rows.h"
#include "backends/cpu/host_memory.h"
#include "backends/cpu/kernels/kernel_set.h"
#include "backends/cpu/rope_table.h"
#include "backends/cpu/thread_pool.h"
#include "runtime/ranks/device.h"

namespace trtstack::cpu {

class SharedMemoryCollective;

// The step being computed.
struct HostStep {
  const Batch* batch = nullptr;
  std::uint64_t number = 0;
  bool has_adapters = false;
  // For each token:
  std::vector<std::int32_t> tokens;  // with the forwarded ones filled in
  std::vector<std::int32_t> positions;
  std::vector<const SequenceSlice*> slices;
  std::vector<const ImageRun*> images;  // null for text

  RopePosition rope_position(int token) const {
    return batch->rope_position(token, positions[token]);
  }

  std::span<const StateRun> runs_of(const SequenceSlice& slice) const {
    const auto from = [&](int token) {
      return std::ranges::lower_bound(batch->state_runs, token, {}, &StateRun::first_token);
    };
    return {from(slice.first_token), from(slice.first_token + slice.num_tokens)};
  }

  AdapterPlace adapter_of(const Value& value, int row) const {
    return slices[value.rows == Rows::kTokens ? row : batch->output_rows[row]]->adapter;
  }

  int num_rows(const Value& value) const {
    return static_cast<int>(value.rows == Rows::kTokens ? tokens.size()
                                                        : batch->output_rows.size());
  }
};

// Whose input a worker last prepared in its own rows of the scratch space.
struct alignas(64) OwnInput {
  const void* projection = nullptr;
  std::uint64_t step = 0;

  bool operator==(const OwnInput&) const = default;
};

struct Context {
  Context(const KernelSet& kernel_set, std::span<const int> threads_of_ranks, int rank)
      : kernels(kernel_set), pool(threads_of_ranks, rank) {}

  // Calls body(row) for each row. Rows are shared among threads only in amounts that repay it.
  template <class Body>
  void for_rows(int num_rows, int row_width, const Body& body) {
    constexpr int kMinElements = 8192;
    pool.for_ranges(num_rows, std::max(1, kMinElements / row_width), [&](int begin, int end, int) {
      for (int row = begin; row < end; ++row) body(row);
    });
  }

  float* row_of(const Value& value, std::ptrdiff_t row) const {
    return memory->address<float>(value) + row * value.width;
  }

  // Gives `adapted` the rows of `value` whose adapters change that operation's one matrix. Returns
  // whether there are any.
  bool find_adapted_rows(std::size_t operation, const Value& value) {
    if (!step.has_adapters) return false;
    adapted.start(memory->adapters, operation);
    for (int row = 0; row < step.num_rows(value); ++row) {
      adapted.add(row, step.adapter_of(value, row), 0);
    }
    return !adapted.empty();
  }

  // An operation's part of a slot. Null for kNoState.
  float* state_of(StateSlot slot, std::size_t offset) const {
    if (slot == kNoState) return nullptr;
    return reinterpret_cast<float*>(memory->states + slot * plan->state_bytes + offset);
  }

  const KernelSet& kernels;
  ThreadPool pool;
  HostMemory host_memory;
  const Plan* plan = nullptr;
  const MemoryMap* memory = nullptr;
  SharedMemoryCollective* collective = nullptr;  // among several ranks
  std::size_t index = 0;                         // of the operation being bound
  bool norm_is_done = false;                     // the next operation, by the all-reduce before it
  StepLimits limits;
  HostStep step;
  AdaptedRows adapted{kernels, pool};                      // of the product being computed
  std::vector<std::span<const std::byte>> linear_weights;  // in the order that a step reads them
  bool multiplies_pairs = false;  // some product runs on the set's PairKernels

  Scratch<float> transformed_input;
  Scratch<ActivationBlock> quantized_input;
  Scratch<float> group_sums;
  std::vector<OwnInput> own_inputs = std::vector<OwnInput>(pool.size());  // for each worker
  Scratch<float> expert_hidden;  // [slot, width], as operations/experts.cpp describes
  Scratch<float> expert_outputs;
  Scratch<float> attention_scratch;  // for each worker
  Scratch<float> attention_parts;
  Scratch<float> scan_inputs;  // as operations/scan.cpp describes
  std::vector<std::unique_ptr<RopeTable>> rope_tables;
};

// Each file in operations/ specializes this. The context outlives the kernel.
template <class Op>
Kernel bind_operation(const Op& op, Context& context);

// Measures the context's threads, with its kernels' instructions. Ranks call it together, so each
// finds its share of the machine.
Ceilings probe_ceilings(Context& context, const std::optional<Membership>& membership);

}  // namespace trtstack::cpu
