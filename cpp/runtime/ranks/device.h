// What a back end gives the plan runner.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/batch.h"
#include "runtime/engine/plan.h"
#include "runtime/ranks/collective.h"
#include "runtime/runner.h"
#include "trtstack/profiler.h"

namespace trtstack {

class Tunable;

// Sizes that are fixed for a runner's life.
struct StepLimits {
  std::int32_t max_slices = 0;
  std::int32_t max_tokens = 0;
  std::int32_t max_outputs = 0;
  std::int32_t max_seq_len = 0;
  std::int32_t tokens_per_block = 0;
};

// A device before anything is loaded, and what its own buffers will take beside the arena and the
// logits. Those that do not grow with the limits are left out.
struct StepRoom {
  std::size_t free_bytes = 0;
  std::size_t bytes_per_row = 0;     // of the arena
  std::size_t bytes_per_output = 0;  // of StepLimits::max_outputs
};

// Device memory, freed with its handle. Only the back end may dereference it.
using DeviceBuffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// (num_blocks + 1) * tokens_per_block * KvGroup::bytes_per_token() bytes. The extra block, with
// id num_blocks, is the null block: no sequence owns it, and padding rows may write to it.
struct KvPool {
  std::byte* data = nullptr;
  std::int32_t num_blocks = 0;
};

// Where a plan's arrays are on the device. It outlives the kernels.
struct MemoryMap {
  const std::byte* constants = nullptr;
  std::byte* arena = nullptr;
  std::size_t arena_rows = 0;  // a multiple of kAlignment, so that every value is aligned
  float* logits = nullptr;     // [max_outputs, Plan::logits_width]
  // These are replaced after the kernels are bound, so a kernel reads them when it runs.
  std::vector<KvPool> kv_pools;
  std::byte* states = nullptr;  // [slots, Plan::state_bytes]
  std::byte* adapters = nullptr;

  template <class T = void>
  const T* address(const Constant& constant) const {
    return static_cast<const T*>(static_cast<const void*>(constants + constant.offset));
  }
  template <class T = void>
  T* address(const Value& value) const {
    return static_cast<T*>(value.offset ? static_cast<void*>(arena + *value.offset * arena_rows)
                                        : logits);
  }
  // Null for an absent constant or value.
  template <class T = void, class Array>
  auto address(const std::optional<Array>& array) const {
    return array ? address<T>(*array) : nullptr;
  }
};

// How a device's kernels read an adapter's A and B.
struct AdapterFormat {
  int panel_rows = 1;          // they lie as [panel, column, row of the panel]
  int rank_multiple = 1;       // of each part
  bool keeps_float32 = false;  // beside a float32 weight
  // Stores values * factor as one row of a panel.
  void (*write_row)(std::span<const float> values, float factor, bool in_float32,
                    std::byte* first) = nullptr;
};

struct Processor {
  std::string name;  // with all that tells its kind from another's, such as a driver
  int count = 1;     // that are visible
  bool is_emulated = false;
};

// One bound operation. It runs on, or is enqueued for, the step that its device is submitting.
using Kernel = std::function<void()>;

// One rank's processor. The plan runner calls survey, join, load_constants, allocate, bind, warm_up
// with pools of no blocks, free_memory, allocate and warm_up again; then submit and collect. It
// does so on the rank's thread, while the other ranks do the same.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::int32_t max_steps_in_flight() const = 0;
  // See RunnerInfo. It is asked once the kernels are bound.
  virtual std::int32_t max_rows_ahead() const { return 0; }
  virtual MemoryUsage memory_usage() const = 0;

  // `plans` are every rank's. Unset where the default limits cost too little to be worth lowering.
  virtual std::optional<StepRoom> survey(std::span<const Plan> /*plans*/, int /*rank*/) {
    return std::nullopt;
  }
  // Sets up the collectives. Not called for an engine of one rank.
  virtual void join(const Membership& membership, const StepLimits& limits) = 0;
  // `constants` is the mapped data section, which outlives the device.
  virtual const std::byte* load_constants(std::span<const std::byte> constants) = 0;
  // Uninitialized, and aligned to kAlignment. `purpose` is for the out-of-memory message.
  virtual DeviceBuffer allocate(std::size_t bytes, std::string_view purpose) = 0;
  // The plan's shapes and offsets have been checked. A device checks its own layouts' sizes, and
  // throws std::runtime_error for whatever it does not implement.
  virtual std::vector<Kernel> bind(const Plan& plan, const StepLimits& limits,
                                   const MemoryMap& memory) = 0;
  // Makes whatever depends on the pools' addresses, such as CUDA graphs.
  virtual void warm_up(std::span<const Kernel> /*kernels*/) {}
  virtual std::size_t free_memory() const = 0;
  // Bytes for the KV pools when the user has set no limit.
  virtual std::size_t default_kv_bytes() const = 0;
  // Whether a block takes memory only from when it is written until give_back(). See Runner.
  virtual bool kv_grows_on_use() const { return false; }
  virtual void give_back(std::int32_t /*group*/, BlockId /*block*/) {}

  // Copies blocks, forwards tokens, runs the kernels in order and samples. See Runner.
  virtual void submit(const Batch& batch, std::span<const Kernel> kernels) = 0;
  // Only rank 0's result is used.
  virtual StepResult collect() = 0;

  // These serve BlockAccess, on any thread. The identity is what, besides the engine, decides a
  // block's bytes: the layout and the kind of processor. The arguments have been checked. The
  // group after the last is that of the state slots.
  virtual std::string kv_identity() const = 0;
  virtual void read_block(std::int32_t group, BlockId block, std::span<std::byte> destination) = 0;
  virtual void write_block(std::int32_t group, BlockId block,
                           std::span<const std::byte> source) = 0;

  // These serve AdapterAccess, after bind(). There is no format where kernels take no adapters.
  virtual std::optional<AdapterFormat> adapter_format() const { return std::nullopt; }
  // Before the first adapter, between two steps' submissions.
  virtual void prepare_for_adapters() {}
  virtual void write_adapter(std::byte* destination, std::span<const std::byte> source) {
    std::ranges::copy(source, destination);
  }

  // These serve the self-test, between steps. The defaults suit a device whose memory is the
  // host's.
  virtual Processor processor() const { return {kv_identity()}; }
  virtual void write_memory(std::byte* destination, std::span<const std::byte> source) {
    std::ranges::copy(source, destination);
  }
  virtual void read_memory(const std::byte* source, std::span<std::byte> destination) {
    std::copy_n(source, destination.size(), destination.begin());
  }

  // Null where the kernels have no candidates. It lives as long as the device.
  virtual Tunable* tunable() { return nullptr; }

  // For a profile, this is called after the first warm_up. It measures the processor, and has every
  // later step timed.
  virtual Ceilings begin_profiling() { throw std::invalid_argument("this device has no profile"); }
  // Of the step collected last.
  virtual StepTimes step_times() const { return {}; }
};

}  // namespace trtstack
