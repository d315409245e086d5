#include "triton/deployment.h"

#include <unistd.h>

#include <csignal>
#include <utility>

namespace trtstack::triton {

bool is_live(api::Server* server) {
  bool live = false;
  take(api::TRITONSERVER_ServerIsLive(server, &live));
  return live;
}

Deployment::Deployment(api::Server* server, std::string executor)
    : server_(server), executor_name_(std::move(executor)) {}

std::shared_ptr<Deployment> Deployment::of(api::Server* server, const std::string& repository,
                                           const std::string& executor) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<Deployment>> all;
  const std::scoped_lock lock(mutex);
  std::weak_ptr<Deployment>& known = all[repository + "/" + executor];
  std::shared_ptr<Deployment> deployment = known.lock();
  if (!deployment) known = deployment = std::make_shared<Deployment>(server, executor);
  return deployment;
}

void Deployment::add_model(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  models_.insert(name);
}

void Deployment::remove_model(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  models_.extract(name);
}

std::shared_ptr<Supervisor> Deployment::start_executor(const ExecutorSpec& spec) {
  ++num_starting_;
  const std::shared_ptr<void> at_exit(nullptr, [this](void*) { --num_starting_; });
  auto executor =
      std::make_shared<Supervisor>(spec, [this](const Supervisor& self) { give_up(self); });
  std::shared_ptr<Supervisor> former;
  const std::scoped_lock lock(mutex_);
  loaded_.emplace(std::stoull(spec.version), executor);
  former = std::exchange(serving_, loaded_.rbegin()->second);
  return executor;
}

void Deployment::remove_executor(const std::shared_ptr<Supervisor>& executor) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(loaded_, [&](const auto& entry) { return entry.second == executor; });
  if (!loaded_.empty()) {
    serving_ = loaded_.rbegin()->second;
  } else if (!models_.empty() && is_live(server_)) {
    log(api::Level::kWarning, executor_name_ + " is unloaded, but its engine runs on for " +
                                  *models_.begin() + " and the other models that use it");
  }
}

bool Deployment::has_executor() const {
  const std::scoped_lock lock(mutex_);
  return serving_ != nullptr;
}

bool Deployment::is_ready() const {
  const std::scoped_lock lock(mutex_);
  return serving_ && serving_->is_ready();
}

void Deployment::require_executor(const std::string& model) const {
  if (has_executor()) return;
  const std::string error =
      take(api::TRITONSERVER_ServerLoadModel(server_, executor_name_.c_str()));
  if (has_executor()) return;
  log(api::Level::kError, model + " cannot serve until " + executor_name_ + " is loaded: " + error);
  take(api::TRITONSERVER_ServerUnloadModel(server_, model.c_str()));
}

// Triton 2.51 never asks a model whether it is ready, and unloads one only under explicit control.
void Deployment::give_up(const Supervisor& executor) const {
  const std::scoped_lock lock(mutex_);
  if (serving_.get() != &executor) return;
  // Detached, since unloading ends by joining the caller's thread.
  std::thread([server = server_, name = executor_name_, models = models_] {
    if (!is_live(server)) return;
    if (!take(api::TRITONSERVER_ServerUnloadModel(server, name.c_str())).empty()) {
      log(api::Level::kError, name + " cannot come back, so Triton shuts down");
      kill(getpid(), SIGTERM);
      return;
    }
    log(api::Level::kError, name + " cannot come back, so its models are unloaded");
    for (const std::string& model : models) {
      take(api::TRITONSERVER_ServerUnloadModel(server, model.c_str()));
    }
    // A load that fails, unlike an unloading, also fails the readiness of the whole server.
    take(api::TRITONSERVER_ServerLoadModel(server, name.c_str()));
  }).detach();
}

void Deployment::submit(std::unique_ptr<Call> call) const {
  std::string frame;
  try {
    frame = call->frame();
  } catch (const std::exception& error) {
    call->fail(api::Code::kInvalid, error.what());
    return;
  }
  const std::scoped_lock lock(mutex_);
  if (serving_) {
    serving_->submit(std::move(call), std::move(frame));
  } else {
    call->fail(api::Code::kUnavailable, "the model " + executor_name_ + " is not loaded");
  }
}

}  // namespace trtstack::triton
