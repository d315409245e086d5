// Building the text of errors and notices.
#pragma once

#include <cstddef>
#include <iomanip>
#include <sstream>
#include <string>

namespace trtstack {

template <class... Parts>
std::string message(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

inline std::string mebibytes(std::size_t bytes) {
  return message(std::fixed, std::setprecision(1), static_cast<double>(bytes) / (1U << 20U),
                 " MiB");
}

}  // namespace trtstack
