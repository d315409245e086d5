#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "triton/supervisor.h"

namespace trtstack::triton {

// The models of one engine. Calls go to its executor's highest version, and to the latest load of
// that. The last executor outlives its own model for as long as any of the others is loaded.
class Deployment {
 public:
  Deployment(api::Server* server, std::string executor);
  // Models share it if they name one executor in one repository.
  static std::shared_ptr<Deployment> of(api::Server* server, const std::string& repository,
                                        const std::string& executor);

  void add_model(const std::string& name);
  void remove_model(const std::string& name);
  std::shared_ptr<Supervisor> start_executor(const ExecutorSpec& spec);
  void remove_executor(const std::shared_ptr<Supervisor>& executor);
  bool has_executor() const;
  bool is_starting() const { return num_starting_ > 0; }
  bool is_ready() const;

  // Has Triton load the executor if it is missing, and else unload `model`. Triton must be live.
  void require_executor(const std::string& model) const;
  void submit(std::unique_ptr<Call> call) const;

 private:
  // Makes readiness fail, if `executor` is the one that serves.
  void give_up(const Supervisor& executor) const;

  api::Server* const server_;
  const std::string executor_name_;
  std::atomic<int> num_starting_ = 0;
  mutable std::mutex mutex_;
  std::multiset<std::string> models_;
  std::multimap<uint64_t, std::shared_ptr<Supervisor>> loaded_;
  std::shared_ptr<Supervisor> serving_;  // dropped outside the lock, since that drains it
};

// False while Triton starts, and once it exits.
bool is_live(api::Server* server);

}  // namespace trtstack::triton
