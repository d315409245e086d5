#include "backends/cuda/step_deadline.h"

#include <charconv>
#include <cstdlib>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "support/message.h"

namespace trtstack::cuda {
namespace {

constexpr const char* kTimeoutVariable = "TRTSTACK_STEP_TIMEOUT";
constexpr std::chrono::seconds kDefaultTimeout{300};

}  // namespace

std::chrono::seconds read_step_timeout() {
  const char* variable = std::getenv(kTimeoutVariable);
  if (variable == nullptr || *variable == '\0') return kDefaultTimeout;
  const std::string_view text = variable;
  int seconds = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), seconds);
  if (error != std::errc{} || end != text.end() || seconds < 1) {
    throw std::invalid_argument(message(
        kTimeoutVariable, " must be a whole number of seconds, 1 or more, not '", text, "'"));
  }
  return std::chrono::seconds(seconds);
}

StepDeadline::Timed::Timed(StepDeadline& deadline) : deadline_(deadline) {
  ++deadline_.progress_;
  ++deadline_.depth_;
}

StepDeadline::Timed::~Timed() {
  --deadline_.depth_;
  ++deadline_.progress_;
}

void StepDeadline::count(std::chrono::milliseconds interval) {
  const std::uint64_t progress = progress_;
  const bool is_waiting = std::exchange(seen_progress_, progress) == progress && depth_ > 0;
  waited_ = is_waiting ? waited_ + interval : std::chrono::milliseconds(0);
  if (waited_ < limit_) return;
  throw std::runtime_error(message("a step did not end within ", limit_.count(),
                                   " s, so one of the GPUs, or a link between them, has hung. "
                                   "Check nvidia-smi and restart. If steps really take this long, "
                                   "raise ",
                                   kTimeoutVariable, "."));
}

}  // namespace trtstack::cuda
