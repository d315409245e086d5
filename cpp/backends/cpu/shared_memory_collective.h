// The collectives of ranks that are threads of one process: they read each other's memory.
#pragma once

#include <memory>

#include "backends/cpu/context.h"
#include "runtime/ranks/collective.h"

namespace trtstack::cpu {

// Its values are float32, and a call has finished when it returns.
class SharedMemoryCollective final : public Collective {
 public:
  // The context outlives this.
  SharedMemoryCollective(const Membership& membership, const StepLimits& limits, Context& context);

  void all_reduce(DataType type, const void* input, void* output, std::size_t count,
                  DeviceQueue queue) override;
  void gather_logits(const float* logits, int rows, DeviceQueue queue) override;
  const float* whole_logits() const override;

 private:
  struct Shared;

  void sum(std::size_t begin, std::size_t end) const;

  Membership membership_;
  Context& context_;
  std::shared_ptr<Shared> shared_;
};

}  // namespace trtstack::cpu
