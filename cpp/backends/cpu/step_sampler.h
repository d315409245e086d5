// Samples a step. Several ranks share the work, and its results.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "backends/cpu/context.h"
#include "backends/cpu/sampler.h"
#include "runtime/ranks/collective.h"

namespace trtstack::cpu {

class StepSampler {
 public:
  // `logits` is [outputs, whole_logits_width(plan)]. It and the context outlive this.
  StepSampler(const Plan& plan, const float* logits, const std::optional<Membership>& membership,
              Context& context);

  // Of the context's step. The results are whole once every rank has returned.
  void sample();
  StepResult results() const;

 private:
  struct Results {
    std::vector<SampledToken> samples;
    std::vector<std::size_t> first_alternatives;  // for each sample
    std::vector<Alternative> alternatives;
    std::vector<float> returned_logits;
  };

  const float* logits_of(std::ptrdiff_t output) const { return logits_ + output * logits_width_; }
  void prepare_results(const Batch& batch);

  const float* logits_;
  int logits_width_;
  int vocab_size_;
  std::optional<Membership> membership_;
  Context& context_;
  std::vector<Sampler> samplers_;  // for each worker
  std::shared_ptr<Results> results_;
};

}  // namespace trtstack::cpu
