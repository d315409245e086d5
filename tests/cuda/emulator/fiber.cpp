#include "cuda/emulator/fiber.h"

namespace trtstack::emulator {

#ifdef __x86_64__

// swapcontext makes a system call, and one tensor-core instruction takes 32 switches.
extern "C" void trtstack_switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .type trtstack_switch_stack, @function
trtstack_switch_stack:
  .irp register, rbp, rbx, r12, r13, r14, r15
  pushq %\register
  .endr
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  popq %\register
  .endr
  ret
  .size trtstack_switch_stack, . - trtstack_switch_stack
  .popsection
)");

void Fiber::restart(std::span<std::byte> stack, void (*entry)()) {
  constexpr int kSavedRegisters = 6;
  void** top = reinterpret_cast<void**>(stack.data() + stack.size());
  *--top = nullptr;  // the entry's return address: ends a backtrace, and aligns the stack
  *--top = reinterpret_cast<void*>(entry);
  stack_pointer_ = top - kSavedRegisters;
}

void Fiber::switch_to(Fiber& next) { trtstack_switch_stack(&stack_pointer_, next.stack_pointer_); }

#else

void Fiber::restart(std::span<std::byte> stack, void (*entry)()) {
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack.data();
  context_.uc_stack.ss_size = stack.size();
  context_.uc_link = nullptr;
  makecontext(&context_, entry, 0);
}

void Fiber::switch_to(Fiber& next) { swapcontext(&context_, &next.context_); }

#endif

}  // namespace trtstack::emulator
