#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "triton/call.h"
#include "triton/gauges.h"
#include "triton/worker_process.h"

namespace trtstack::triton {

struct ExecutorSpec {
  std::string name, version;
  std::string folder;      // of that version
  std::string parameters;  // of its config, as JSON
  std::string metrics_model;
};

// Passes calls to one worker, and starts another when that dies or hangs.
class Supervisor {
 public:
  // Returns once the engine has run a step, or throws. `give_up` is called if it cannot come back.
  Supervisor(ExecutorSpec spec, std::function<void(const Supervisor&)> give_up);
  // Waits for the calls that were submitted.
  ~Supervisor();

  void submit(std::unique_ptr<Call> call, std::string frame);
  bool is_ready() const { return is_ready_; }

 private:
  struct Waiting {
    std::unique_ptr<Call> call;
    std::string frame;
  };

  void run(std::promise<void> started);
  void serve(const std::function<void()>& on_ready);
  void pass_on_waiting(WorkerProcess& worker);
  void pass_on_cancellations(WorkerProcess& worker);
  void answer(const Parts& frame, WorkerProcess& worker);
  void fail_running(const std::string& reason);

  const ExecutorSpec spec_;
  const std::function<void(const Supervisor&)> give_up_;
  const int wake_;  // an eventfd
  std::atomic<bool> is_ready_ = false, is_stopping_ = false;
  std::atomic<size_t> held_ = 0, capacity_ = 0;  // calls

  std::mutex mutex_;  // over these two
  std::list<Waiting> waiting_;
  std::string fatal_;  // why there will be no more workers

  // The thread's own.
  std::map<std::string, std::unique_ptr<Call>, std::less<>> running_;
  Gauges gauges_;
  std::thread thread_;
};

}  // namespace trtstack::triton
