#pragma once

#include <cstddef>
#include <span>

namespace trtstack {

struct GuardedPages;

// Reading a mapped file that has been cut short, or whose disk has failed, raises SIGBUS. While
// this lives, such a read turns the whole mapping into zeros instead, and goes on. Any other SIGBUS
// goes to the handler that was there before.
class BusErrorGuard {
 public:
  explicit BusErrorGuard(std::span<std::byte> mapping);
  BusErrorGuard(const BusErrorGuard&) = delete;
  BusErrorGuard& operator=(const BusErrorGuard&) = delete;
  ~BusErrorGuard();

  bool was_hit() const;

 private:
  GuardedPages* pages_;
};

}  // namespace trtstack
