#include "trtstack/executor.h"

#include <atomic>
#include <numeric>
#include <thread>
#include <utility>

#include "executor/decoding/beam_search.h"
#include "executor/requests/admission.h"
#include "executor/requests/responses.h"
#include "executor/steps/step_loop.h"

namespace trtstack {

class Executor::Impl {
 public:
  Impl(std::unique_ptr<Runner> draft_runner, std::unique_ptr<Runner> runner,
       const ExecutorConfig& config)
      : channels(config), config_(config) {
    auto loop =
        std::make_unique<StepLoop>(std::move(draft_runner), std::move(runner), config, channels);
    limits = loop->limits();
    initial_stats = loop->idle_stats();
    tower_ = loop->tower();
    thread_ = std::jthread([this, loop = std::move(loop)]() mutable {
      loop->run();
      loop.reset();  // shutdown gives the engine's memory back
      channels.busy_since = Channels::kIdle;
      channels.kv_events.stop();
      channels.responses.stop();
    });
  }

  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  ~Impl() {
    channels.inbox.post(CancelAll{});
    channels.inbox.close();
  }

  // Checking and setting up happen here, on the caller's thread, so that no step waits for them.
  std::vector<RequestId> enqueue(std::vector<Request> requests) {
    std::vector<RequestId> ids(requests.size());
    std::iota(ids.begin(), ids.end(), next_id_.fetch_add(ids.size()));
    Arrivals accepted;
    std::vector<Update> refusals;
    for (std::size_t i = 0; i < requests.size(); ++i) {
      try {
        admit(requests[i], limits, config_);
        admit_images(requests[i], tower_, limits);
      } catch (const std::invalid_argument& error) {
        refusals.push_back(
            error_update(ids[i], requests[i].client_id, {ErrorKind::kRefused, error.what()}));
        continue;
      }
      accepted.push_back(std::make_unique<RequestState>(
          ids[i], std::move(requests[i]), config_.kv_cache_config.enable_block_reuse));
      RequestState& request = *accepted.back();
      if (request.spec.sampling_config.beam_width > 1) {
        request.beams = std::make_shared<BeamSearch>(request, limits.vocab_size);
      }
      if (tower_ && !request.spec.images.empty()) {
        request.images = std::make_unique<PromptImages>(request.spec, *tower_);
      }
    }

    channels.responses.expect(ids);
    try {
      channels.inbox.enqueue(std::move(accepted));
    } catch (...) {
      channels.responses.withdraw(ids);
      throw;
    }
    channels.responses.deliver(refusals);
    return ids;
  }

  Channels channels;
  ExecutorLimits limits;
  IterationStats initial_stats;

 private:
  ExecutorConfig config_;
  std::optional<TowerInfo> tower_;
  std::atomic<RequestId> next_id_ = 1;
  std::jthread thread_;  // last, so that it is joined first
};

Executor::Executor(std::unique_ptr<Runner> runner, const ExecutorConfig& config)
    : Executor(nullptr, std::move(runner), config) {}

Executor::Executor(std::unique_ptr<Runner> draft_runner, std::unique_ptr<Runner> runner,
                   const ExecutorConfig& config) {
  validate_config(config);
  if (runner == nullptr) throw std::invalid_argument("an executor needs a runner");
  if (runner->info().pooling || (draft_runner != nullptr && draft_runner->info().pooling)) {
    throw std::invalid_argument("the engine embeds or scores texts: it cannot generate");
  }
  const auto& speculation = config.speculative_config;
  if (draft_runner != nullptr && !speculation) {
    throw std::invalid_argument("a draft runner needs a speculative_config");
  }
  if (draft_runner == nullptr && speculation && speculation->draft_engine) {
    throw std::invalid_argument("with a runner of your own, pass a draft runner, not draft_engine");
  }
  impl_ = std::make_unique<Impl>(std::move(draft_runner), std::move(runner), config);
}

Executor::~Executor() = default;

RequestId Executor::enqueue_request(Request request) {
  std::vector<Request> requests;
  requests.push_back(std::move(request));
  return impl_->enqueue(std::move(requests)).front();
}

std::vector<RequestId> Executor::enqueue_requests(std::vector<Request> requests) {
  return impl_->enqueue(std::move(requests));
}

std::vector<Response> Executor::await_responses(Timeout timeout) {
  return impl_->channels.responses.await_any(timeout);
}

std::vector<Response> Executor::await_responses(RequestId id, Timeout timeout) {
  return impl_->channels.responses.await(id, timeout);
}

std::size_t Executor::get_num_responses_ready(std::optional<RequestId> id) const {
  return impl_->channels.responses.num_ready(id);
}

void Executor::cancel_request(RequestId id) { impl_->channels.inbox.post(Cancel{id}); }

void Executor::cancel_sequence(RequestId id, std::int32_t sequence_index) {
  impl_->channels.inbox.post(Cancel{id, sequence_index});
}

void Executor::cancel_all_requests() { impl_->channels.inbox.post(CancelAll{}); }

std::vector<IterationStats> Executor::get_latest_iteration_stats() {
  return impl_->channels.iteration_stats.take();
}

std::vector<RequestStatsPerIteration> Executor::get_latest_request_stats() {
  return impl_->channels.request_stats.take();
}

const IterationStats& Executor::initial_stats() const { return impl_->initial_stats; }

std::vector<KvCacheEvent> Executor::get_latest_kv_cache_events(Timeout timeout) {
  return impl_->channels.kv_events.await(timeout);
}

Seconds Executor::iteration_age() const {
  const Clock::time_point since = impl_->channels.busy_since;
  return since == Channels::kIdle ? Seconds() : Clock::now() - since;
}

const ExecutorLimits& Executor::limits() const { return impl_->limits; }

bool Executor::can_enqueue_requests() const { return impl_->channels.inbox.is_open(); }

std::optional<std::string> Executor::failure() const { return impl_->channels.failure.get(); }

bool Executor::shutdown(Timeout timeout) {
  impl_->channels.inbox.close();
  return impl_->channels.responses.await_stop(timeout);
}

}  // namespace trtstack
