// CUTLASS's wgmma and TMA kernels: their types, their arguments, and the choice among them.
// Runner::run<Gemm>(arguments, stream) launches one, or stands in for it under the emulator.
#pragma once

#include <cstdint>
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <stdexcept>
#include <type_traits>

#include "common/tile_choice.h"
#include "dense_gemm/dense_problem.h"

namespace trtstack::cuda::sm90 {

// Two warpgroups either take a tile each, so that one's epilogue hides behind the other's
// products, or share a larger one.
enum class Schedule : std::uint8_t { kPingpong, kCooperative };

template <int kRowCount, int kColumnCount, Schedule kSchedule, int kClusterRows,
          int kClusterColumns>
struct Tile {
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr bool kPingpong = kSchedule == Schedule::kPingpong;
  using Cluster = cute::Shape<cute::Int<kClusterRows>, cute::Int<kClusterColumns>, cute::_1>;
};

template <typename Element, typename Output, typename Tile>
struct Gemm {
  static constexpr bool kFp8 = sizeof(Element) == 1;
  static constexpr int kAlignment = 16 / sizeof(Element);
  static constexpr int kOutputAlignment = 16 / sizeof(Output);
  using Shape = cute::Shape<cute::Int<Tile::kRows>, cute::Int<Tile::kColumns>,
                            cute::Int<128 / sizeof(Element)>>;

  template <template <typename> typename Function, typename Result, typename... Operands>
  using Apply = cutlass::epilogue::fusion::Sm90EVT<
      cutlass::epilogue::fusion::Sm90Compute<Function, Result, float,
                                             cutlass::FloatRoundStyle::round_to_nearest>,
      Operands...>;
  using Sum = cutlass::epilogue::fusion::Sm90AccFetch;
  using PerColumn = cutlass::epilogue::fusion::Sm90RowBroadcast<0, Shape, float>;
  using PerRow = cutlass::epilogue::fusion::Sm90ColBroadcast<0, Shape, float>;
  using Finish = std::conditional_t<
      kFp8,
      Apply<cutlass::homogeneous_multiply_add, Output,
            Apply<cutlass::multiplies, float, Sum, PerColumn>, PerRow, PerColumn>,
      Apply<cutlass::plus, Output, Sum, PerColumn>>;

  using EpilogueSchedule =
      std::conditional_t<Tile::kPingpong, cutlass::epilogue::TmaWarpSpecialized,
                         cutlass::epilogue::TmaWarpSpecializedCooperative>;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Shape, typename Tile::Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void,
      cutlass::layout::RowMajor, kOutputAlignment, Output, cutlass::layout::RowMajor,
      kOutputAlignment, EpilogueSchedule, Finish>::CollectiveOp;

  using Pingpong =
      std::conditional_t<kFp8, cutlass::gemm::KernelTmaWarpSpecializedPingpongFP8FastAccum,
                         cutlass::gemm::KernelTmaWarpSpecializedPingpong>;
  using Cooperative =
      std::conditional_t<kFp8, cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8FastAccum,
                         cutlass::gemm::KernelTmaWarpSpecializedCooperative>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element, cutlass::layout::RowMajor,
      kAlignment, Element, cutlass::layout::ColumnMajor, kAlignment, float, Shape,
      typename Tile::Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      std::conditional_t<Tile::kPingpong, Pingpong, Cooperative>>::CollectiveOp;

  // A struct rather than an alias keeps the kernel's symbol short.
  struct Kernel
      : cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int>, Mainloop, Epilogue> {};

  static typename Kernel::Arguments arguments(const DenseProblem& problem, int multiprocessors) {
    const auto rows_apart = [](std::int64_t stride) {
      return cute::make_stride(stride, cute::_1{}, std::int64_t{0});
    };
    typename Kernel::Arguments arguments;
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    arguments.problem_shape = {problem.rows, problem.n, problem.k};
    arguments.mainloop = {static_cast<const Element*>(problem.input),
                          rows_apart(problem.input_stride),
                          static_cast<const Element*>(problem.weight), rows_apart(problem.k)};
    if constexpr (kFp8) {
      arguments.epilogue.thread = {
          {{}, {problem.scales.weight}, {}}, {problem.scales.input}, {problem.bias}, {}};
    } else {
      arguments.epilogue.thread = {{}, {problem.bias}, {}};
    }
    arguments.epilogue.ptr_D = static_cast<Output*>(problem.output);
    arguments.epilogue.dD = rows_apart(problem.output_stride);
    arguments.hw_info.sm_count = multiprocessors;
    return arguments;
  }

  static void require_implementable(const typename Kernel::Arguments& arguments) {
    if (!Kernel::can_implement(arguments) || Kernel::get_workspace_size(arguments) > 0) {
      throw std::invalid_argument("CUTLASS cannot take a product of this shape or alignment");
    }
  }
};

template <typename Runner, typename Element, typename Output, typename Tile>
void run(const DenseProblem& problem, int multiprocessors, cudaStream_t stream) {
  using Chosen = Gemm<Element, Output, Tile>;
  Runner::template run<Chosen>(Chosen::arguments(problem, multiprocessors), stream);
}

using Square = Tile<128, 128, Schedule::kPingpong, 1, 2>;
using Wide = Tile<128, 256, Schedule::kCooperative, 2, 1>;

// Wide tiles move less data, but their epilogue is not hidden, which weighs more in FP8.
template <typename Runner, typename Element, typename Output>
DenseLaunch choose(const DenseProblem& problem, int multiprocessors) {
  const double wide_time = problem.rows < (problem.fp8 ? 4096 : 1024) ? 2.1 : 1.85;
  return fastest<DenseLaunch>(
      problem, multiprocessors,
      {{Square::kRows, Square::kColumns, 1, run<Runner, Element, Output, Square>},
       {Wide::kRows, Wide::kColumns, wide_time, run<Runner, Element, Output, Wide>}});
}

template <typename T>
using CutlassType =
    std::conditional_t<std::is_same_v<T, __half>, cutlass::half_t, cutlass::bfloat16_t>;

template <typename Runner>
void run_16bit(const DenseProblem& problem, int multiprocessors, cudaStream_t stream) {
  dispatch(problem.type, [&]<typename T>() {
    using Element = CutlassType<T>;
    if (problem.float32_output) {
      return run<Runner, Element, float, Square>(problem, multiprocessors, stream);
    }
    choose<Runner, Element, Element>(problem, multiprocessors)(problem, multiprocessors, stream);
  });
}

template <typename Runner>
void run_fp8(const DenseProblem& problem, int multiprocessors, cudaStream_t stream) {
  dispatch(problem.type, [&]<typename T>() {
    choose<Runner, cutlass::float_e4m3_t, CutlassType<T>>(problem, multiprocessors)(
        problem, multiprocessors, stream);
  });
}

}  // namespace trtstack::cuda::sm90
