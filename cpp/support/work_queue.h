// Threads that begin jobs in order, and are started as they are needed.
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

namespace trtstack {

class WorkQueue {
 public:
  explicit WorkQueue(std::size_t max_threads, std::optional<std::size_t> stack_bytes = {})
      : max_threads_(max_threads), stack_bytes_(stack_bytes) {
    threads_.reserve(max_threads);
  }
  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;

  // Waits for the jobs that have begun, and drops the rest.
  ~WorkQueue() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_all();
    for (const pthread_t thread : threads_) pthread_join(thread, nullptr);
  }

  // Starts the first thread now, so that post() always has one.
  void start() {
    const std::lock_guard lock(mutex_);
    if (threads_.empty()) add_thread();
  }

  // The job must not throw. This throws std::system_error if there is no thread to run it.
  void post(std::function<void()> job) {
    {
      const std::lock_guard lock(mutex_);
      if (jobs_.size() >= num_idle_ && threads_.size() < max_threads_) add_thread();
      jobs_.push_back(std::move(job));
    }
    changed_.notify_one();
  }

 private:
  // Not a std::thread, whose stack cannot be sized.
  void add_thread() {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    if (stack_bytes_) pthread_attr_setstacksize(&attributes, *stack_bytes_);
    const auto enter = [](void* self) -> void* {
      static_cast<WorkQueue*>(self)->serve();
      return nullptr;
    };
    pthread_t thread{};
    const int error = pthread_create(&thread, &attributes, enter, this);
    pthread_attr_destroy(&attributes);
    if (error == 0) threads_.push_back(thread);
    if (threads_.empty()) {
      throw std::system_error(error, std::generic_category(), "cannot start a worker thread");
    }
  }

  void serve() {
    while (true) {
      std::unique_lock lock(mutex_);
      ++num_idle_;
      changed_.wait(lock, [this] { return stopping_ || !jobs_.empty(); });
      --num_idle_;
      if (stopping_) return;
      const std::function<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
    }
  }

  const std::size_t max_threads_;
  const std::optional<std::size_t> stack_bytes_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  std::vector<pthread_t> threads_;
  std::size_t num_idle_ = 0;
  bool stopping_ = false;
};

}  // namespace trtstack
