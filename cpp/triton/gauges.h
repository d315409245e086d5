#pragma once

#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "triton/api.h"

namespace trtstack::triton {

// One executor's gauges on Triton's metrics port.
class Gauges {
 public:
  Gauges(std::string model, std::string version)
      : model_(std::move(model)), version_(std::move(version)) {}

  Gauges(const Gauges&) = delete;
  Gauges& operator=(const Gauges&) = delete;

  ~Gauges() {
    for (const auto& [_, metric] : metrics_) {
      if (metric != nullptr) take(api::TRITONSERVER_MetricDelete(metric));
    }
  }

  // `readings` holds each one's family, description, label, label's value and number.
  void show(std::span<const std::string_view> readings) {
    for (; readings.size() >= 5; readings = readings.subspan(5)) {
      const auto [entry, is_new] =
          metrics_.try_emplace(std::string(readings[0]).append(readings[3]));
      if (is_new) entry->second = create(readings);
      double number = 0;
      readings[4].copy(reinterpret_cast<char*>(&number), sizeof number);
      if (entry->second != nullptr) take(api::TRITONSERVER_MetricSet(entry->second, number));
    }
  }

 private:
  // Families are shared and never deleted: Triton counts a gauge's users within one family object,
  // and an executor has the same gauges as the one that it replaces.
  static api::MetricFamily* family_of(const std::string& name, const std::string& description) {
    static std::mutex mutex;
    static std::map<std::string, api::MetricFamily*> families;
    const std::scoped_lock lock(mutex);
    api::MetricFamily*& family = families[name];
    if (family == nullptr) {
      take(api::TRITONSERVER_MetricFamilyNew(&family, api::kGauge, name.c_str(),
                                             description.c_str()));
    }
    return family;
  }

  static api::Parameter* label(const std::string& name, const std::string& value) {
    return api::TRITONSERVER_ParameterNew(name.c_str(), api::kStringParameter, value.c_str());
  }

  api::Metric* create(std::span<const std::string_view> reading) const {
    api::MetricFamily* family = family_of(std::string(reading[0]), std::string(reading[1]));
    if (family == nullptr) return nullptr;
    std::array labels{label("model", model_), label("version", version_),
                      label(std::string(reading[2]), std::string(reading[3]))};
    api::Metric* metric = nullptr;
    take(api::TRITONSERVER_MetricNew(&metric, family, labels.data(), labels.size()));
    for (api::Parameter* parameter : labels) api::TRITONSERVER_ParameterDelete(parameter);
    return metric;
  }

  std::string model_, version_;
  std::map<std::string, api::Metric*> metrics_;  // null where Triton's metrics are turned off
};

}  // namespace trtstack::triton
