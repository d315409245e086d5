// Samples a step. Several ranks share the work, and its results.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "backends/cpu/context.h"
#include "backends/cpu/sampler.h"
#include "runtime/ranks/collective.h"
#include "support/arithmetic.h"

namespace trtstack::cpu {

class StepSampler {
 public:
  // `logits` is [outputs, whole_logits_width(plan)]. It and the context outlive this.
  StepSampler(const Plan& plan, const float* logits, const std::optional<Membership>& membership,
              Context& context)
      : logits_(logits),
        logits_width_(whole_logits_width(plan)),
        returned_width_(plan.returned_width()),
        membership_(membership),
        context_(context) {
    for (int worker = 0; worker < context.pool.size(); ++worker) {
      samplers_.emplace_back(context.kernels, plan.vocab_size, context.host_memory);
    }
    const auto make = [] { return std::make_shared<Results>(); };
    results_ = membership ? membership->group.share(membership->rank, make) : make();
  }

  // Of the context's step. The results are whole once every rank has returned.
  // Sample i is drawn by rank i % ranks.
  void sample() {
    const Batch& batch = *context_.step.batch;
    const int rank = membership_ ? membership_->rank : 0;
    const int ranks = membership_ ? membership_->group.size() : 1;
    if (rank == 0) prepare_results(batch);
    if (membership_) membership_->group.meet(rank);

    const int count = ceil_div(static_cast<int>(batch.samples.size()) - rank, ranks);
    context_.pool.for_ranges(count, 1, [&](int begin, int end, int worker) {
      for (int i = begin * ranks + rank; i < end * ranks; i += ranks) {
        const SampleSpec& spec = batch.samples[i];
        results_->samples[i] = samplers_[worker].sample(
            logits_of(spec.output), spec, batch,
            context_.step.tokens[batch.output_rows[spec.output]],
            std::span(results_->alternatives)
                .subspan(results_->first_alternatives[i], spec.num_alternatives));
      }
    });
  }

  StepResult results() const {
    return {results_->samples, results_->alternatives, results_->returned_logits};
  }

 private:
  struct Results {
    std::vector<SampledToken> samples;
    std::vector<std::size_t> first_alternatives;  // for each sample
    std::vector<Alternative> alternatives;
    std::vector<float> returned_logits;
  };

  const float* logits_of(std::ptrdiff_t output) const { return logits_ + output * logits_width_; }

  void prepare_results(const Batch& batch) {
    Results& results = *results_;
    results.first_alternatives.clear();
    std::size_t num_alternatives = 0;
    for (const SampleSpec& spec : batch.samples) {
      results.first_alternatives.push_back(num_alternatives);
      num_alternatives += spec.num_alternatives;
    }
    results.alternatives.resize(num_alternatives);
    results.samples.resize(batch.samples.size());
    results.returned_logits.clear();
    for (const std::int32_t output : batch.returned_logits) {
      results.returned_logits.insert(results.returned_logits.end(), logits_of(output),
                                     logits_of(output) + returned_width_);
    }
  }

  const float* logits_;
  int logits_width_;
  int returned_width_;
  std::optional<Membership> membership_;
  Context& context_;
  std::vector<Sampler> samplers_;  // for each worker
  std::shared_ptr<Results> results_;
};

}  // namespace trtstack::cpu
