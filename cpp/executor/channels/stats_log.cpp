#include "executor/channels/stats_log.h"

#include <array>
#include <chrono>
#include <ctime>

namespace trtstack {

std::string current_timestamp() {
  using std::chrono::system_clock;
  const system_clock::time_point now = system_clock::now();
  const std::time_t seconds = system_clock::to_time_t(now);
  std::tm local{};
  localtime_r(&seconds, &local);
  std::array<char, 32> text{};
  const std::size_t length = std::strftime(text.data(), text.size(), "%m-%d-%Y %H:%M:%S.", &local);

  const auto microseconds = now.time_since_epoch() / std::chrono::microseconds(1) % 1'000'000;
  return std::string(text.data(), length) + std::to_string(1'000'000 + microseconds).substr(1);
}

}  // namespace trtstack
