#include "support/bus_error_guard.h"

#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <tuple>

namespace trtstack {

// The handler can take no lock, so entries are reused and never freed.
struct GuardedPages {
  std::atomic<std::byte*> begin = nullptr;  // null while the entry is free
  std::atomic<std::byte*> end = nullptr;
  std::atomic<bool> is_taken = true;
  std::atomic<bool> was_hit = false;
  GuardedPages* next = nullptr;
};

namespace {

std::atomic<GuardedPages*> guarded_pages = nullptr;
struct sigaction earlier_bus_action;

bool replace_with_zeros(const std::byte* address) {
  for (GuardedPages* pages = guarded_pages; pages != nullptr; pages = pages->next) {
    std::byte* const begin = pages->begin;
    std::byte* const end = pages->end;
    if (begin == nullptr || address < begin || address >= end || pages->begin != begin) continue;
    pages->was_hit = true;
    constexpr int kInPlace = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    return mmap(begin, end - begin, PROT_READ, kInPlace, -1, 0) != MAP_FAILED;
  }
  return false;
}

void on_bus_error(int signal, siginfo_t* info, void* /*context*/) {
  const int earlier_errno = errno;
  const bool is_fault = info->si_code > 0;  // as opposed to a signal that was sent
  if (!is_fault || !replace_with_zeros(static_cast<const std::byte*>(info->si_addr))) {
    sigaction(signal, &earlier_bus_action, nullptr);
    if (!is_fault) std::ignore = raise(signal);  // a fault comes again by itself
  }
  errno = earlier_errno;
}

void install_bus_handler() {
  struct sigaction action{};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &action, &earlier_bus_action);
}

GuardedPages* take_guard_entry() {
  for (GuardedPages* pages = guarded_pages; pages != nullptr; pages = pages->next) {
    if (!pages->is_taken.exchange(true)) return pages;
  }
  auto* pages = new GuardedPages{.next = guarded_pages};
  while (!guarded_pages.compare_exchange_weak(pages->next, pages)) {
  }
  return pages;
}

}  // namespace

BusErrorGuard::BusErrorGuard(std::span<std::byte> mapping) : pages_(take_guard_entry()) {
  static std::once_flag installed;
  std::call_once(installed, install_bus_handler);
  pages_->was_hit = false;
  pages_->end = mapping.data() + mapping.size();
  pages_->begin = mapping.data();
}

BusErrorGuard::~BusErrorGuard() {
  pages_->begin = nullptr;
  pages_->is_taken = false;
}

bool BusErrorGuard::was_hit() const { return pages_->was_hit; }

}  // namespace trtstack
