#include "executor/guided/workers.h"

#include <system_error>
#include <utility>

namespace trtstack {
namespace {

// llguidance recurses along a chain of rules, and running out of stack would end the process. This
// holds the longest chain that fits in a guide. Only the part in use takes memory.
constexpr std::size_t kStackBytes = std::size_t{512} << 20U;

}  // namespace

Workers::~Workers() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (const pthread_t thread : threads_) pthread_join(thread, nullptr);
}

void Workers::post(std::function<void()> job) {
  {
    const std::lock_guard lock(mutex_);
    if (jobs_.size() >= num_idle_ && threads_.size() < max_threads_) start_thread();
    jobs_.push_back(std::move(job));
  }
  changed_.notify_one();
}

void Workers::start_thread() {
  threads_.reserve(max_threads_);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  const auto enter = [](void* self) -> void* {
    static_cast<Workers*>(self)->serve();
    return nullptr;
  };
  pthread_t thread{};
  const int error = pthread_create(&thread, &attributes, enter, this);
  pthread_attr_destroy(&attributes);
  if (error == 0) threads_.push_back(thread);
  if (threads_.empty()) {
    throw std::system_error(error, std::generic_category(), "cannot start a thread for grammars");
  }
}

void Workers::serve() {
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

}  // namespace trtstack
