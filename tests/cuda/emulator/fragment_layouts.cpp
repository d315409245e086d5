#include "cuda/emulator/fragment_layouts.h"

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

namespace trtstack::emulator {
namespace {

// Copy traits count in bits, so their `unit` is an element's width.
template <int kValues, typename Layout>
Fragment<kValues> tabulate(Layout layout, int unit = 1) {
  Fragment<kValues> table{};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int value = 0; value < kValues; ++value) {
      table[lane][value] = static_cast<std::uint16_t>(layout(lane, value * unit) / unit);
    }
  }
  return table;
}

}  // namespace

FragmentLayouts tabulate_fragment_layouts() {
  using Mma = cute::MMA_Traits<cute::SM80_16x8x16_F32F16F16F32_TN>;
  return {
      .a = tabulate<8>(Mma::ALayout{}),
      .b = tabulate<4>(Mma::BLayout{}),
      .c = tabulate<4>(Mma::CLayout{}),
      .plain = tabulate<8>(cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>::DstLayout{}, 16),
      .transposed = tabulate<8>(cute::Copy_Traits<cute::SM75_U16x8_LDSM_T>::DstLayout{}, 16),
  };
}

}  // namespace trtstack::emulator
