// size_engine BACKEND ENGINE prints, as JSON, the sizes that the engine gets with no options on the
// back end's card. It loads no weights, so the engine may be hollow and the card emulated.
#include <dlfcn.h>

#include <iostream>
#include <stdexcept>

#include "backends/gpu_backend.h"
#include "runtime/ranks/forecast.h"

namespace trtstack {
namespace {

std::vector<StepRoom> survey(const char* backend, const Engine& engine) {
  void* library = dlopen(backend, RTLD_NOW | RTLD_LOCAL);
  void* symbol = library != nullptr ? dlsym(library, kOpenDeviceSymbol) : nullptr;
  if (symbol == nullptr) throw std::runtime_error(dlerror());
  std::vector<std::unique_ptr<Device>> devices(engine.plans.size());
  for (auto& device : devices) reinterpret_cast<OpenDevice*>(symbol)({}, device);
  std::vector<StepRoom> rooms;
  for (const Plan& plan : engine.plans) {
    const std::optional<StepRoom> room = devices[plan.rank]->survey(engine.plans, plan.rank);
    if (!room) throw std::runtime_error("the back end does not describe its card");
    rooms.push_back(*room);
  }
  return rooms;
}

void print_sizes(const Engine& engine, const std::vector<StepRoom>& rooms) {
  const auto [limits, buffers, states, kv] = forecast_sizes(engine.directory, {}, rooms);
  std::cout << R"({"max_batch_size": )" << limits.max_slices << R"(, "max_num_tokens": )"
            << limits.max_tokens << R"(, "max_seq_len": )" << kv.max_seq_len
            << R"(, "weight_bytes": )" << engine.files.front().constants.size()
            << R"(, "step_bytes": )" << buffers.front() << R"(, "pool_tokens": [)";
  const char* separator = "";
  for (const std::int32_t blocks : kv.blocks) {
    std::cout << separator << blocks * limits.tokens_per_block;
    separator = ", ";
  }
  std::cout << "]}\n";
}

}  // namespace
}  // namespace trtstack

int main(int count, char** arguments) try {
  if (count != 3) throw std::invalid_argument("usage: size_engine BACKEND ENGINE");
  const trtstack::Engine engine = trtstack::open_engine(arguments[2]);
  trtstack::print_sizes(engine, trtstack::survey(arguments[1], engine));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
