#include "backends/cpu/kernels/kernel_set.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

#ifdef TRTSTACK_HAS_AVX2
#include <cpuid.h>

#include "backends/cpu/kernels/avx2.h"
#endif

namespace trtstack::cpu {
namespace {

#ifdef TRTSTACK_HAS_AVX2
constexpr KernelSet kAvx2Kernels{
    .name = "avx2",
    .quantize = avx2::quantize,
    .multiply_integers = avx2::multiply_integers,
    .multiply_floats = avx2::multiply_floats,
    .activate = avx2::activate,
    .soft_cap = avx2::soft_cap,
    .maximum = avx2::maximum,
    .exponentiate = avx2::exponentiate,
};

bool supports_avx2() {
  // Not every compiler's __builtin_cpu_supports knows F16C.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif

}  // namespace

std::vector<const KernelSet*> supported_kernel_sets() {
  std::vector<const KernelSet*> sets;
#ifdef TRTSTACK_HAS_AVX2
  if (supports_avx2()) sets.push_back(&kAvx2Kernels);
#endif
  sets.push_back(&kPortableKernels);
  return sets;
}

const KernelSet& choose_kernel_set() {
  const auto sets = supported_kernel_sets();
  const char* variable = std::getenv("TRTSTACK_CPU_KERNELS");
  const std::string wanted = variable != nullptr ? variable : "";
  if (wanted.empty()) return *sets.front();
  std::string names;
  for (const KernelSet* set : sets) {
    if (wanted == set->name) return *set;
    names += names.empty() ? "" : ", ";
    names += set->name;
  }
  throw std::invalid_argument("TRTSTACK_CPU_KERNELS is '" + wanted +
                              "', but this processor's kernels are: " + names);
}

}  // namespace trtstack::cpu
