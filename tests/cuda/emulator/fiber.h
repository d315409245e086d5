#pragma once

#include <cstddef>
#include <span>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace trtstack::emulator {

// A suspended flow of control. A new Fiber stands for whoever first switches away from it.
class Fiber {
 public:
  // The next switch to this fiber calls `entry`, which must not return.
  void restart(std::span<std::byte> stack, void (*entry)());

  // Suspends the caller, which is this fiber, and resumes `next`.
  void switch_to(Fiber& next);

 private:
#ifdef __x86_64__
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_{};
#endif
};

}  // namespace trtstack::emulator
