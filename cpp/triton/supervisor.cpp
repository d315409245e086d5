#include "triton/supervisor.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace trtstack::triton {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr const char* kProtocol = "1";  // PROTOCOL in link.py
constexpr auto kTick = 50ms;
constexpr auto kImportTime = 120s;  // before a worker's first frame, which sets its own limit
constexpr auto kExitTime = 30s;
constexpr int kMostFailedStarts = 3;

int number_in(std::string_view text) { return std::stoi(std::string(text)); }

void cancel(WorkerProcess& worker, const Call& call) {
  std::string frame;
  for (const auto part : Parts{"cancel", call.id()}) append_part(frame, part);
  worker.send(std::move(frame));
}

}  // namespace

Supervisor::Supervisor(ExecutorSpec spec, std::function<void(const Supervisor&)> give_up)
    : spec_(std::move(spec)),
      give_up_(std::move(give_up)),
      wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      gauges_(spec_.metrics_model, spec_.version) {
  std::promise<void> started;
  std::future<void> start = started.get_future();
  thread_ = std::thread(&Supervisor::run, this, std::move(started));
  try {
    start.get();
  } catch (...) {
    thread_.join();
    close(wake_);
    throw;
  }
}

Supervisor::~Supervisor() {
  is_stopping_ = true;
  thread_.join();
  close(wake_);
}

void Supervisor::submit(std::unique_ptr<Call> call, std::string frame) {
  const std::scoped_lock lock(mutex_);
  if (!fatal_.empty()) {
    call->fail(api::Code::kUnavailable, fatal_);
  } else if (held_ >= capacity_) {
    call->fail(api::Code::kUnavailable,
               "the queue is full: " + std::to_string(capacity_) +
                   " requests are held. Try again later, or raise max_queue_size");
  } else {
    ++held_;
    waiting_.push_back({std::move(call), std::move(frame)});
    eventfd_write(wake_, 1);
  }
}

void Supervisor::run(std::promise<void> started) {
  bool has_started = false;
  std::string reason;
  for (int failed_starts = 0; failed_starts < kMostFailedStarts; ++failed_starts) {
    std::this_thread::sleep_for(std::max(0, failed_starts) * 1s);
    try {
      serve([&] {
        failed_starts = -1;
        if (!std::exchange(has_started, true)) started.set_value();
      });
      return;
    } catch (const std::exception& error) {
      reason = spec_.name + (is_ready_ ? " has stopped: " : " cannot start: ") + error.what();
    }
    is_ready_ = false;
    if (!has_started) {
      started.set_exception(std::make_exception_ptr(std::runtime_error(reason)));
      return;
    }
    log(api::Level::kError, reason);
    fail_running(reason);
    if (is_stopping_ && held_ == 0) return;
  }
  {
    const std::scoped_lock lock(mutex_);
    fatal_ = reason;
    for (Waiting& waiting : waiting_) waiting.call->fail(api::Code::kUnavailable, reason);
    waiting_.clear();
  }
  if (!is_stopping_) give_up_(*this);
}

// Runs one worker until it is no longer needed. Throws if it fails before that.
void Supervisor::serve(const std::function<void()>& on_ready) {
  WorkerProcess worker({kProtocol, spec_.name, spec_.folder, spec_.parameters});
  std::chrono::seconds most_silence = kImportTime;
  bool has_spoken = false;
  const auto receive = [&](const Parts& frame) {
    const std::string_view kind = frame.at(0);
    has_spoken = true;
    if (kind == "alive") {
      most_silence = std::chrono::seconds(number_in(frame.at(1)));
      if (!is_stopping_) gauges_.show(std::span(frame).subspan(2));  // a successor shares them
    } else if (kind == "ready") {
      // The worker keeps the bound, in sequences. This one holds while it cannot.
      capacity_ = 2 * std::stoul(std::string(frame.at(1))) + 64;
      is_ready_ = true;
      log(api::Level::kInfo, spec_.name + " runs in process " + std::to_string(worker.pid()));
      on_ready();
    } else if (kind == "failed") {
      throw std::runtime_error(std::string(frame.at(1)));
    } else {
      answer(frame, worker);
    }
  };

  // Counted in ticks, so that a pause of the whole machine is not taken for the worker's.
  int silent_ticks = 0;
  for (auto tick = Clock::now(); !(is_stopping_ && held_ == 0);) {
    if (is_ready_) pass_on_waiting(worker);
    try {
      if (worker.exchange(wake_, kTick, receive)) silent_ticks = 0;
    } catch (const std::runtime_error& error) {
      if (has_spoken) throw;
      throw std::runtime_error(std::string(error.what()) +
                               ". Triton's python3, or TRTSTACK_PYTHON, must import trtstack");
    }
    if (Clock::now() < tick) continue;
    tick = Clock::now() + kTick;
    pass_on_cancellations(worker);
    if (++silent_ticks * kTick > most_silence) {
      throw std::runtime_error("its process was silent for " +
                               std::to_string(most_silence.count()) + " s, and was killed");
    }
  }
  worker.end(kExitTime);
}

void Supervisor::pass_on_waiting(WorkerProcess& worker) {
  const std::scoped_lock lock(mutex_);
  for (auto& [call, frame] : waiting_) {
    worker.send(std::move(frame));
    std::unique_ptr<Call>& place = running_[call->id()];
    place = std::move(call);
  }
  waiting_.clear();
}

void Supervisor::pass_on_cancellations(WorkerProcess& worker) {
  for (const auto& [_, call] : running_) {
    if (call->notice_cancellation()) cancel(worker, *call);
  }
  const std::scoped_lock lock(mutex_);
  held_ -= waiting_.remove_if([](const Waiting& waiting) {
    if (waiting.call->notice_cancellation()) waiting.call->respond({}, true);
    return waiting.call->has_ended();
  });
}

void Supervisor::answer(const Parts& frame, WorkerProcess& worker) {
  const auto found = running_.find(frame.at(1));
  if (found == running_.end()) return;
  Call& call = *found->second;
  const bool is_last = frame[0] != "response";
  if (frame[0] == "error") {
    call.fail(static_cast<api::Code>(number_in(frame.at(2))), std::string(frame.at(3)));
  } else {
    call.respond(std::span(frame).subspan(2), is_last);
  }
  if (!call.has_ended()) return;
  if (!is_last) cancel(worker, call);  // a response could not be sent
  --held_;
  running_.erase(found);
}

void Supervisor::fail_running(const std::string& reason) {
  for (const auto& [_, call] : running_) call->fail(api::Code::kUnavailable, reason);
  held_ -= running_.size();
  running_.clear();
}

}  // namespace trtstack::triton
