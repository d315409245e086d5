// LoRA adapters, in the terms of one engine's matrices. Python's trtstack.adapters makes them of
// PEFT's folders and of TensorRT-LLM's tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace trtstack {

// Output outputs[i] of a matrix gains b[i] . (a x). An embedding's x is its token, one-hot.
struct AdapterPart {
  std::vector<std::int32_t> outputs;  // distinct
  std::int32_t rank = 0;
  std::vector<float> a;  // [rank, the matrix's inputs]
  std::vector<float> b;  // [outputs, rank]
};

// y = gains * (W x + the parts) + bias
struct AdaptedMatrix {
  std::int32_t plan = 0;       // of this rank of the engine
  std::int32_t operation = 0;  // a linear layer, an embedding or a mixture of experts
  std::int32_t matrix = 0;     // of experts: each held one's gate_up, and then its down
  std::vector<AdapterPart> parts;
  std::vector<float> gains;  // DoRA's. Outputs past its end have 1.
};

using Adapter = std::vector<AdaptedMatrix>;

// A request's adapter. Without weights, the task must be cached, or known to PeftCacheConfig::load.
struct LoraConfig {
  std::string task;
  std::shared_ptr<const Adapter> weights;  // they replace any that the task had
};

// Adapters wait on the host, and run from a pool on each rank's device. Each drops the least
// recently used. A request waits while the pool is full of adapters that others use.
struct PeftCacheConfig {
  static constexpr std::size_t kDefaultHostBytes = std::size_t{1} << 30U;

  std::size_t host_cache_size = kDefaultHostBytes;
  // With either, the pool is set aside before the KV cache; with both, the smaller wins. Otherwise
  // the first adapter opens it, in memory that the KV cache has left.
  std::optional<std::size_t> device_cache_size;  // bytes on each rank
  std::optional<float> device_cache_percent;     // a fraction of what is free after loading
  // Runs on a thread of its own. What it throws fails the requests that wait for the task.
  std::function<Adapter(const std::string& task)> load;
};

}  // namespace trtstack
