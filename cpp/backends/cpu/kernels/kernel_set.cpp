#include "backends/cpu/kernels/kernel_set.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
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

// These sets have products of their own, and take the rest from one of the above.
namespace avx_vnni {
extern const Probes kProbes;
void multiply_integers(const IntegerProduct& product);
}  // namespace avx_vnni
namespace avx512_bf16 {
extern const Probes kProbes;
void round_to_pairs(const float* x, int count, float* pairs);
void multiply_pairs(const FloatProduct& product);
}  // namespace avx512_bf16
namespace amx {
extern const Probes kProbes;
void multiply_integers(const IntegerProduct& product);
void multiply_pairs(const FloatProduct& product);
}  // namespace amx
namespace i8mm {
extern const Probes kProbes;
void multiply_integers(const IntegerProduct& product);
}  // namespace i8mm

namespace {

[[maybe_unused]] KernelSet extend(KernelSet set, const char* name, const Probes& probes,
                                  void (*multiply_integers)(const IntegerProduct&),
                                  PairKernels pairs = {}) {
  set.name = name;
  set.probes = &probes;
  if (multiply_integers != set.multiply_integers) set.mixed = nullptr;  // its own are faster
  set.multiply_integers = multiply_integers;
  set.pairs = pairs;
  return set;
}

#if defined(__x86_64__)

// For the features that not every compiler's __builtin_cpu_supports knows.
struct CpuidLeaf {
  CpuidLeaf(unsigned leaf, unsigned subleaf) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }

  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

bool has_bit(unsigned word, unsigned bit) { return (word >> bit & 1U) != 0; }

// Linux lets a process use the tiles only once it has asked, and may refuse.
bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  const unsigned features = CpuidLeaf(7, 0).edx;
  return has_bit(features, 22) && has_bit(features, 24) &&
         has_bit(features, 25) &&  // BF16, TILE, INT8
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

std::vector<KnownKernelSet> detect_sets() {
  static const KernelSet with_vnni =
      extend(avx2::kKernels, "avx_vnni", avx_vnni::kProbes, avx_vnni::multiply_integers);
  static const KernelSet with_bfloat16 = extend(
      avx512::kKernels, "avx512_bf16", avx512_bf16::kProbes, avx512::kKernels.multiply_integers,
      {avx512_bf16::round_to_pairs, avx512_bf16::multiply_pairs});
  static const KernelSet with_tiles =
      extend(avx512::kKernels, "amx", amx::kProbes, amx::multiply_integers,
             {avx512_bf16::round_to_pairs, amx::multiply_pairs});
  const bool has_f16c = has_bit(CpuidLeaf(1, 0).ecx, 29);
  const bool has_avx2 = has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 =
      has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni");
  const unsigned later = CpuidLeaf(7, 1).eax;
  const bool has_bfloat16 = has_avx512 && has_bit(later, 5);
  return {{&with_tiles, has_bfloat16 && may_use_amx()},
          {&with_bfloat16, has_bfloat16},
          {&avx512::kKernels, has_avx512},
          {&with_vnni, has_avx2 && has_bit(later, 4)},
          {&avx2::kKernels, has_avx2},
          {&kPortableKernels, true}};
}

#elif defined(__aarch64__)

std::vector<KnownKernelSet> detect_sets() {
  static const KernelSet with_i8mm =
      extend(neon::kKernels, "i8mm", i8mm::kProbes, i8mm::multiply_integers);
  const bool has_dots = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  return {{&with_i8mm, has_dots && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0},
          {&neon::kKernels, has_dots},
          {&kPortableKernels, true}};
}

#else

std::vector<KnownKernelSet> detect_sets() { return {{&kPortableKernels, true}}; }

#endif

}  // namespace

std::span<const KnownKernelSet> known_kernel_sets() {
  static const std::vector<KnownKernelSet> sets = detect_sets();
  return sets;
}

std::vector<const KernelSet*> supported_kernel_sets() {
  std::vector<const KernelSet*> sets;
  for (const auto& [set, is_supported] : known_kernel_sets()) {
    if (is_supported) sets.push_back(set);
  }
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
