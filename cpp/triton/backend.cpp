// What Triton calls. A model either holds an engine, or takes requests for the one that it names.
#include <dlfcn.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "triton/deployment.h"

namespace trtstack::triton {
namespace {

constexpr std::chrono::milliseconds kPause(10);

// The config's parameters, with what else the worker must know of a model.
nlohmann::json parameters_of(api::Model* model) {
  api::Message* message = nullptr;
  const char* text = nullptr;
  size_t size = 0;
  check(api::TRITONBACKEND_ModelConfig(model, 1, &message));
  const std::unique_ptr<api::Message, decltype(&api::TRITONSERVER_MessageDelete)> owner(
      message, api::TRITONSERVER_MessageDelete);
  check(api::TRITONSERVER_MessageSerializeToJson(message, &text, &size));
  auto config = nlohmann::json::parse(text, text + size);
  auto parameters = nlohmann::json::object();
  for (const auto& [name, entry] : config["parameters"].items()) {
    parameters[name] = entry.at("string_value");
  }
  if (parameters.contains("interface")) {
    parameters["decoupled"] = config["model_transaction_policy"]["decoupled"] == true;
    parameters["num_outputs"] = config["output"].size();
  }
  return parameters;
}

class Model {
 public:
  explicit Model(api::Model* model) {
    const char *name = nullptr, *folder = nullptr;
    uint64_t version = 0;
    int kind = 0;
    api::Server* server = nullptr;
    check(api::TRITONBACKEND_ModelName(model, &name));
    check(api::TRITONBACKEND_ModelVersion(model, &version));
    check(api::TRITONBACKEND_ModelRepository(model, &kind, &folder));
    check(api::TRITONBACKEND_ModelServer(model, &server));
    const nlohmann::json parameters = parameters_of(model);
    const auto path = std::filesystem::absolute(folder) / std::to_string(version);
    name_ = name;
    parameters_ = parameters.dump(-1, ' ', /*ensure_ascii=*/true);
    deployment_ = Deployment::of(server, path.lexically_normal().parent_path().parent_path(),
                                 parameters.value("executor", name_));
    if (parameters.contains("executor")) {
      deployment_->add_model(name_);
      search_ = std::async(std::launch::async, [this, server] { find_executor(server); });
      return;
    }
    // Gauges bear the name of the token-level model, as dashboards expect.
    const std::string label = name_.substr(0, name_.rfind("trtstack_executor")) + "tensorrt_llm";
    executor_ =
        deployment_->start_executor({name_, std::to_string(version), path, parameters_, label});
  }

  ~Model() {
    is_unloading_ = true;
    if (executor_) {
      deployment_->remove_executor(executor_);
    } else {
      search_.wait();
      deployment_->remove_model(name_);
    }
  }

  bool is_ready() const { return deployment_->is_ready(); }

  void execute(api::Instance* instance, std::atomic<int>& held, api::Request* request) const {
    auto call = std::make_unique<Call>(instance, held, request, parameters_);
    if (executor_) {
      call->fail(api::Code::kUnsupported, name_ + " takes no requests: send them to its models");
      return;
    }
    while (!deployment_->has_executor() && is_executor_coming())
      std::this_thread::sleep_for(kPause);
    deployment_->submit(std::move(call));
  }

 private:
  bool is_executor_coming() const {
    return deployment_->is_starting() || search_.wait_for(kPause * 0) != std::future_status::ready;
  }

  // Triton loads models in any order, so the executor is missing only once Triton has started.
  void find_executor(api::Server* server) const {
    for (; !is_unloading_ && !deployment_->has_executor(); std::this_thread::sleep_for(kPause)) {
      if (is_live(server) && !deployment_->is_starting())
        return deployment_->require_executor(name_);
    }
  }

  std::string name_, parameters_;
  std::shared_ptr<Deployment> deployment_;
  std::shared_ptr<Supervisor> executor_;
  std::atomic<bool> is_unloading_ = false;
  std::future<void> search_;
};

Model* state_of(api::Model* model) {
  void* state = nullptr;
  check(api::TRITONBACKEND_ModelState(model, &state));
  return static_cast<Model*>(state);
}

const Model& model_of(api::Instance* instance) {
  api::Model* model = nullptr;
  check(api::TRITONBACKEND_ModelInstanceModel(instance, &model));
  return *state_of(model);
}

std::atomic<int>* calls_of(api::Instance* instance) {
  void* state = nullptr;
  check(api::TRITONBACKEND_ModelInstanceState(instance, &state));
  return static_cast<std::atomic<int>*>(state);
}

// Each model holds a copy of this library. The first that Triton loaded does the work for them all,
// so that they find each other.
template <typename... Arguments>
api::Error* in_first_copy(const char* name, const auto& work, Arguments... arguments) {
  static void* const first = dlopen("libtriton_trtstack.so", RTLD_NOW | RTLD_NOLOAD);
  void* entry = dlsym(first, name);
  Dl_info theirs{}, ours{};
  if (dladdr(entry, &theirs) != 0 && dladdr(static_cast<const void*>(&first), &ours) != 0 &&
      theirs.dli_fbase != ours.dli_fbase) {
    return reinterpret_cast<api::Error* (*)(Arguments...)>(entry)(arguments...);
  }
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return api::TRITONSERVER_ErrorNew(api::Code::kUnavailable, error.what());
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

api::Error* TRITONBACKEND_ModelInitialize(api::Model* model) {
  const auto work = [=] { check(api::TRITONBACKEND_ModelSetState(model, new Model(model))); };
  return in_first_copy(__func__, work, model);
}

api::Error* TRITONBACKEND_ModelFinalize(api::Model* model) {
  return in_first_copy(__func__, [=] { delete state_of(model); }, model);
}

api::Error* TRITONBACKEND_ModelInstanceInitialize(api::Instance* instance) {
  return api::TRITONBACKEND_ModelInstanceSetState(instance, new std::atomic<int>(0));
}

// A change of `instance_group` removes instances without waiting for their requests.
api::Error* TRITONBACKEND_ModelInstanceFinalize(api::Instance* instance) {
  const auto work = [=] {
    const std::unique_ptr<std::atomic<int>> calls(calls_of(instance));
    while (calls && *calls > 0) std::this_thread::sleep_for(kPause);
  };
  return in_first_copy(__func__, work, instance);
}

api::Error* TRITONBACKEND_ModelInstanceExecute(api::Instance* instance, api::Request** requests,
                                               uint32_t count) {
  const auto work = [=] {
    for (api::Request* request : std::span(requests, count)) {
      model_of(instance).execute(instance, *calls_of(instance), request);
    }
  };
  return in_first_copy(__func__, work, instance, requests, count);
}

// Only releases after 2.51 ask.
api::Error* TRITONBACKEND_ModelInstanceReady(api::Instance* instance) {
  const auto work = [=] {
    if (!model_of(instance).is_ready()) throw std::runtime_error("the executor is not running");
  };
  return in_first_copy(__func__, work, instance);
}
}
#pragma GCC visibility pop

}  // namespace trtstack::triton
