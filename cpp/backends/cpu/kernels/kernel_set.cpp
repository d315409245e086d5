#include "backends/cpu/kernels/kernel_set.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace trtstack::cpu {

// vector_kernels.cpp defines one of these each time that it is compiled.
namespace avx2 {
extern const KernelSet kKernels;
}
namespace avx512 {
extern const KernelSet kKernels;
}
namespace neon {
extern const KernelSet kKernels;
}

std::vector<const KernelSet*> supported_kernel_sets() {
  std::vector<const KernelSet*> sets;
#if defined(__x86_64__)
  // Not every compiler's __builtin_cpu_supports knows F16C.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512vnni")) {
      sets.push_back(&avx512::kKernels);
    }
    sets.push_back(&avx2::kKernels);
  }
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) sets.push_back(&neon::kKernels);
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
