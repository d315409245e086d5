#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include "triton/api.h"

namespace trtstack::triton {

// One executor's gauges on Triton's metrics port.
class Gauges {
 public:
  Gauges(std::string model, std::string version);
  Gauges(const Gauges&) = delete;
  Gauges& operator=(const Gauges&) = delete;
  ~Gauges();

  // `readings` holds each one's family, description, label, label's value and number.
  void show(std::span<const std::string_view> readings);

 private:
  api::Metric* create(std::span<const std::string_view> reading) const;

  std::string model_, version_;
  std::map<std::string, api::Metric*> metrics_;  // null where Triton's metrics are turned off
};

}  // namespace trtstack::triton
