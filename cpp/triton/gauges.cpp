#include "triton/gauges.h"

#include <array>
#include <cstring>
#include <mutex>

namespace trtstack::triton {
namespace {

// Families are shared and never deleted: Triton counts a gauge's users within one family object,
// and an executor has the same gauges as the one that it replaces.
api::MetricFamily* family_of(const std::string& name, const std::string& description) {
  static std::mutex mutex;
  static std::map<std::string, api::MetricFamily*> families;
  const std::scoped_lock lock(mutex);
  api::MetricFamily*& family = families[name];
  if (family == nullptr) {
    take(
        api::TRITONSERVER_MetricFamilyNew(&family, api::kGauge, name.c_str(), description.c_str()));
  }
  return family;
}

api::Parameter* label(const std::string& name, const std::string& value) {
  return api::TRITONSERVER_ParameterNew(name.c_str(), api::kStringParameter, value.c_str());
}

}  // namespace

Gauges::Gauges(std::string model, std::string version)
    : model_(std::move(model)), version_(std::move(version)) {}

Gauges::~Gauges() {
  for (const auto& [_, metric] : metrics_) {
    if (metric != nullptr) take(api::TRITONSERVER_MetricDelete(metric));
  }
}

void Gauges::show(std::span<const std::string_view> readings) {
  for (; readings.size() >= 5; readings = readings.subspan(5)) {
    const auto [entry, is_new] = metrics_.try_emplace(std::string(readings[0]).append(readings[3]));
    if (is_new) entry->second = create(readings);
    double number = 0;
    readings[4].copy(reinterpret_cast<char*>(&number), sizeof number);
    if (entry->second != nullptr) take(api::TRITONSERVER_MetricSet(entry->second, number));
  }
}

api::Metric* Gauges::create(std::span<const std::string_view> reading) const {
  api::MetricFamily* family = family_of(std::string(reading[0]), std::string(reading[1]));
  if (family == nullptr) return nullptr;
  std::array labels{label("model", model_), label("version", version_),
                    label(std::string(reading[2]), std::string(reading[3]))};
  api::Metric* metric = nullptr;
  take(api::TRITONSERVER_MetricNew(&metric, family, labels.data(), labels.size()));
  for (api::Parameter* parameter : labels) api::TRITONSERVER_ParameterDelete(parameter);
  return metric;
}

}  // namespace trtstack::triton
