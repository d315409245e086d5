// Chooses the tokens that the runner cannot: those of beams, and those that follow a processor.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "executor/requests/request_table.h"
#include "executor/steps/planned_step.h"
#include "executor/steps/scheduler.h"
#include "runtime/batch.h"
#include "trtstack/logits_processor.h"

namespace trtstack {

class HostDraws {
 public:
  HostDraws(LogitsPostProcessorBatched batched, std::int32_t vocab_size, Scheduler& scheduler,
            RequestTable& requests);

  // Before a step's results are applied. Runs its processors, and returns the results with the
  // tokens drawn after them. They are valid until the next call.
  StepResult process(const PlannedStep& step, StepResult result);
  // Once they are applied. Moves on each search in which all beams have drawn.
  void advance_beams();

 private:
  // One sequence that is ready for its next token, or all the running beams of a search.
  struct Choice {
    Sequence* sequence = nullptr;  // of a search, any
    std::int32_t sample = 0;
    std::vector<std::span<const float>> rows;  // [beam]: the model's logits, for a processor
    std::vector<TokenSpan> tokens;             // [beam]
    std::vector<float> edited;                 // [beam, vocab]

    bool has_ended() const { return sequence->phase == Phase::kEnded; }
    NextLogits fresh_logits();
  };

  void gather(const HostDraw& draw, const StepResult& result);
  void run_processors();
  void run_alone(Choice& choice);
  void draw_token(Choice& choice);
  void advance(const Choice& choice);

  LogitsPostProcessorBatched batched_;
  std::size_t vocab_size_;
  Scheduler& scheduler_;
  RequestTable& requests_;

  std::vector<Choice> choices_;
  std::vector<SampledToken> samples_;
  Batch scratch_;
};

}  // namespace trtstack
