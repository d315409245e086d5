// Chooses the back end that an engine was built for.
#include <cstdlib>
#include <iostream>
#include <stdexcept>

#include "backends/cpu/cpu_device.h"
#include "backends/gpu_backend.h"
#include "backends/open_devices.h"
#include "backends/self_test/card_check.h"
#include "backends/tuning/tuning_record.h"
#include "runtime/engine/file_hashes.h"
#include "runtime/engine/notices.h"
#include "runtime/ranks/plan_runner.h"
#include "support/message.h"

namespace trtstack {
namespace {

std::unique_ptr<Device> open_device(const Plan& plan, const ExecutorConfig& config) {
  const std::string& target = plan.target;
  if (target == "cpu") return cpu::open_device(config, plan.rank, plan.world_size);
  if (is_gpu_target(target)) return open_gpu_device(target, config);
  throw std::runtime_error(message("the engine's target is '", target,
                                   "'; this release runs cpu, cuda and tensorrt engines. Make one "
                                   "with `trtstack build MODEL -o DIR`."));
}

bool skips_self_test() {
  const char* value = std::getenv("TRTSTACK_SKIP_SELF_TEST");
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace

std::vector<std::unique_ptr<Device>> open_devices(const Engine& engine,
                                                  const ExecutorConfig& config) {
  std::vector<std::unique_ptr<Device>> devices;
  devices.reserve(engine.plans.size());
  for (const Plan& plan : engine.plans) devices.push_back(open_device(plan, config));
  verify_rank_files(engine);  // after the quick refusals
  for (const std::string& notice : engine_notices(engine)) {
    std::cerr << message("trtstack: ", notice, "\n");
  }
  // Before the engine takes the card's memory.
  if (is_gpu_target(engine.plans.front().target) && !skips_self_test()) {
    self_test::CardCheck().require_sound(engine.plans);
  }
  return devices;
}

std::unique_ptr<Runner> open_runner(const std::filesystem::path& engine_dir,
                                    const ExecutorConfig& config) {
  Engine engine = open_engine(engine_dir);
  std::vector<std::unique_ptr<Device>> devices = open_devices(engine, config);
  if (devices.front()->tunable() != nullptr) {
    const Selection selection = tuning::selection_for(*devices.front());
    for (const auto& device : devices) device->tunable()->select(selection);
  }
  if (const auto& vision = engine.plans.front().vision) {
    devices.push_back(open_device(*vision, config));
  }
  return std::make_unique<PlanRunner>(std::move(engine), std::move(devices), config);
}

}  // namespace trtstack
