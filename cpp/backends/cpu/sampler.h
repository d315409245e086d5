// The sampler that runtime/sampling_spec.h describes.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/host_memory.h"
#include "backends/cpu/kernels/kernel_set.h"
#include "runtime/batch.h"

namespace trtstack::cpu {

// Holds the scratch space of one thread.
class Sampler {
 public:
  Sampler(const KernelSet& kernels, int vocab_size, HostMemory& memory);

  // `input_token` is the token of the row that gave these logits. `alternatives` has room for
  // spec.num_alternatives.
  SampledToken sample(const float* logits, const SampleSpec& spec, const Batch& batch,
                      std::int32_t input_token, std::span<Alternative> alternatives);

 private:
  struct Candidate {
    std::uint32_t depth;  // the bits of its distance below the best, which sort as that does
    float weight;
  };

  SampledToken choose(const float* logits, float largest, const SampleSpec& spec,
                      const Batch& batch, std::int32_t input_token);
  const float* adjust(const float* logits, const SampleSpec& spec, const Batch& batch,
                      std::int32_t input_token);
  float find_cut(const float* scores, const SampleSpec& spec);
  std::span<Candidate> gather(const float* scores, float floor);
  static float lowest_needed(std::span<Candidate> candidates, double weight);

  const KernelSet& kernels_;
  int vocab_size_;
  Scratch<float> scores_;
  Scratch<float> weights_;
  Scratch<Candidate> candidates_;
};

}  // namespace trtstack::cpu
