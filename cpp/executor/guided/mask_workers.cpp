#include "executor/guided/mask_workers.h"

#include <algorithm>
#include <exception>
#include <string>
#include <thread>
#include <utility>

#include "executor/guided/guide.h"

namespace trtstack {
namespace {

// The loop waits for masks for a quarter of a step's time, or this if it is more.
constexpr Clock::duration kLeastPatience = std::chrono::milliseconds(1);

}  // namespace

MaskWorkers::MaskWorkers(Inbox& inbox, RequestTable& requests)
    : inbox_(inbox),
      requests_(requests),
      workers_(std::clamp(std::thread::hardware_concurrency(), 4U, 16U), kLlguidanceStackBytes) {}

void MaskWorkers::Round::add(std::int32_t jobs) {
  const std::lock_guard lock(mutex);
  unfinished += jobs;
  if (unfinished == 0) done.notify_one();
}

void MaskWorkers::advance(const Step& step) {
  if (step.num_guided_draws == 0) return;
  const Clock::duration patience = std::max(kLeastPatience, step.duration / 4);
  const auto round = std::make_shared<Round>();
  for (const StepSlice& slice : step.slices) {
    Sequence& sequence = *slice.sequence;
    if (sequence.guide == nullptr || !slice.draws || sequence.phase == Phase::kEnded) continue;
    start(sequence, sequence.guide->mask_time() < patience ? round : nullptr);
  }
  std::unique_lock lock(round->mutex);
  round->done.wait_until(lock, Clock::now() + patience, [&] { return round->unfinished == 0; });
}

void MaskWorkers::start(Sequence& sequence, std::shared_ptr<Round> round) {
  sequence.guide->hand_over(TokenSpan(sequence.tokens).last(sequence.num_generated()));
  if (round != nullptr) round->add(1);
  workers_.post([this, guide = sequence.guide, id = sequence.request->id, index = sequence.index,
                 round = std::move(round)] {
    try {
      guide->advance();
      inbox_.wake();
    } catch (const std::exception& error) {
      inbox_.post(Task([this, id, index, cause = std::string(error.what())] {
        RequestState* request = requests_.find(id);
        if (request == nullptr || request->sequences[index].phase == Phase::kEnded) return;
        requests_.fail(*request,
                       {ErrorKind::kRefused,
                        "the guide of guided_decoding_params cannot be followed further: " + cause},
                       KvFate::kKeep);
      }));
    }
    if (round != nullptr) round->add(-1);
  });
}

}  // namespace trtstack
