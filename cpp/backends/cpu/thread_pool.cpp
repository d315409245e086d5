#include "backends/cpu/thread_pool.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <system_error>

#include "support/arithmetic.h"
#include "support/message.h"

namespace trtstack::cpu {
namespace {

// A thread claims this fraction of what is left of a share, so claims shrink toward the finish.
constexpr int kClaimFraction = 4;
// What a waiting thread fetches: in all, which an L2 cache must hold, and between two looks.
constexpr std::size_t kLookaheadBytes = 256UL * 1024;
constexpr std::size_t kLookaheadStep = 1024;

}  // namespace

ThreadPool::ThreadPool(std::span<const int> team, int member)
    : num_threads_(team[member]),
      first_worker_(std::reduce(team.begin(), team.begin() + member)),
      team_size_(std::reduce(team.begin(), team.end())),
      shares_(num_threads_) {
  try {
    for (int thread = 1; thread < num_threads_; ++thread) {
      threads_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    throw std::runtime_error(
        message("cannot start ", num_threads_, " threads; lower num_threads: ", error.what()));
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  work_ready_.notify();
  for (std::thread& thread : threads_) thread.join();
}

ThreadPool::Range ThreadPool::Share::claim(bool from_front) {
  for (Range all = left; all.size() > 0;) {
    const int size = ceil_div(all.size(), kClaimFraction);
    const int middle = from_front ? all.begin + size : all.end - size;
    const Range front{all.begin, middle};
    const Range back{middle, all.end};
    if (left.compare_exchange_weak(all, from_front ? back : front))
      return from_front ? front : back;
  }
  return {};
}

void ThreadPool::Lookahead::aim(std::span<const std::byte> expected, int worker, int num_threads) {
  if (expected.data() == whole) return;
  whole = expected.data();
  const std::size_t share = expected.size() / num_threads;
  left = expected.subspan(share * worker, std::min(share, kLookaheadBytes));
}

void ThreadPool::Lookahead::advance() {
  const std::size_t step = std::min(left.size(), kLookaheadStep);
  for (std::size_t at = 0; at < step; at += kCacheLine) __builtin_prefetch(&left[at], 0, 2);
  left = left.subspan(step);
}

void ThreadPool::run(const Loop& loop) {
  if (resting_) resting_ = false;  // a store in every loop would take the line from its readers
  loop_ = loop;
  const int grains = ceil_div(loop.count, loop.grain);
  unfinished_.store(grains, std::memory_order_relaxed);
  const int busy = std::min(grains, num_threads_);
  const auto boundary = [&](std::int64_t worker) {
    return static_cast<int>(grains * worker / busy);
  };
  for (int worker = 0; worker < busy; ++worker) {
    shares_[worker].left = {boundary(worker), boundary(worker + 1)};
  }
  work_ready_.notify();
  take_ranges(first_worker_, callers_lookahead_);
  loop_done_.wait_until([&] {
    callers_lookahead_.advance();
    return unfinished_ == 0;
  });
}

bool ThreadPool::has_unclaimed_work() const {
  return std::ranges::any_of(shares_,
                             [](const Share& share) { return share.left.load().size() > 0; });
}

void ThreadPool::assist(ThreadPool& other) {
  for_ranges(num_threads_, 1, [&](int, int, int worker) {
    Lookahead unused;
    other.take_ranges(worker, unused);
  });
}

void ThreadPool::take_ranges(int worker, Lookahead& lookahead) {
  const int thread = worker - first_worker_;  // out of range for another pool's
  int finished = 0;
  for (int i = 0; i < num_threads_; ++i) {
    const int owner = (thread + team_size_ * num_threads_ + i) % num_threads_;
    Share& share = shares_[owner];
    const bool is_own = owner == thread;
    for (Range range = share.claim(is_own); range.size() > 0; range = share.claim(is_own)) {
      const int end = std::min(range.end * loop_.grain, loop_.count);
      loop_.call(loop_.body, range.begin * loop_.grain, end, worker);
      finished += range.size();
      if (is_own) lookahead.aim(loop_.expected, thread, num_threads_);
    }
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) loop_done_.notify();
}

void ThreadPool::serve(int thread) {
  Lookahead lookahead;
  const auto is_called = [&] { return shares_[thread].left.load().size() > 0 || stopping_; };
  while (!stopping_) {
    work_ready_.wait_until([&] {
      lookahead.advance();
      return is_called() || resting_;
    });
    if (resting_) work_ready_.wait_until([&] { return is_called() || !resting_; }, {});
    take_ranges(first_worker_ + thread, lookahead);
  }
}

}  // namespace trtstack::cpu
