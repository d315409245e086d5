// Threads for llguidance's work, started as they are needed.
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

namespace trtstack {

class Workers {
 public:
  explicit Workers(std::size_t max_threads) : max_threads_(max_threads) {}
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();  // drops the jobs that have not begun

  // The job must not throw. This throws std::system_error if there is no thread to run it.
  void post(std::function<void()> job);

 private:
  void start_thread();
  void serve();

  const std::size_t max_threads_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  std::vector<pthread_t> threads_;
  std::size_t num_idle_ = 0;
  bool stopping_ = false;
};

}  // namespace trtstack
