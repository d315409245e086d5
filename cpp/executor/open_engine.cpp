// Apart from the rest of Executor, so that a program with a runner of its own links no back end.
#include "executor/admission.h"
#include "runtime/runner.h"
#include "trtstack/executor.h"

namespace trtstack {
namespace {

std::unique_ptr<Runner> open_checked(const std::filesystem::path& engine_dir,
                                     const ExecutorConfig& config) {
  validate_config(config);
  return open_runner(engine_dir, config);
}

}  // namespace

Executor::Executor(const std::filesystem::path& engine_dir, const ExecutorConfig& config)
    : Executor(open_checked(engine_dir, config), config) {}

}  // namespace trtstack
