#include "common/tile_choice.h"
#include "dense_gemm/few_rows_sm90.cuh"

namespace trtstack::cuda {
namespace {

template <typename T, int kColumns, int kRows, int kTiles>
constexpr TileChoice<DenseLaunch> tile(double time) {
  return {kRows, kColumns, time,
          few_rows::launch_kernel<few_rows::Kernel<T, kColumns, kRows, kTiles>>};
}

// Times are rough microseconds for rows of 4096 bytes on an H100, where memory is not the limit.
template <typename T>
DenseLaunch choose(const DenseProblem& problem, int multiprocessors) {
  // Here it always is, and the narrowest tile keeps it busy to the end.
  if (problem.rows <= 8) return few_rows::launch_kernel<few_rows::Kernel<T, 32, 8, 4>>;
  return fastest(problem, multiprocessors,
                 {tile<T, 32, 32, 4>(5.5), tile<T, 64, 32, 2>(6.5), tile<T, 64, 64, 2>(7.6),
                  tile<T, 64, 128, 2>(11.5)});
}

}  // namespace

void run_few_rows_sm90(const DenseProblem& problem, int multiprocessors, cudaStream_t stream) {
  const DenseLaunch run = problem.fp8 ? choose<__nv_fp8_e4m3>(problem, multiprocessors)
                                      : dispatch(problem.type, [&]<typename T>() {
                                          return choose<T>(problem, multiprocessors);
                                        });
  run(problem, multiprocessors, stream);
}

}  // namespace trtstack::cuda
