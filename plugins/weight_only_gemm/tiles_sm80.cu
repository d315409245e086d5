// The choice of tiles for every card but Hopper.
#include "weight_only_gemm/kernel_sm80.cuh"

namespace trtstack::cuda::weight_only {
namespace {

using enum Segments;
using Launch = void (*)(const NarrowProblem&, cudaStream_t);

template <typename Format>
Launch choose(const NarrowProblem& problem, int multiprocessors) {
  using Large = Shape<kInTurn, 8, 2, 64, 1>;
  if (problem.n >= kLeastUncutColumns) {
    if (problem.rows <= 32) return sm80::launch_kernel<Format, Shape<kOnlyOne, 4, 2, 16, 2>>;
  } else if (problem.rows <= 16) {
    return sm80::launch_kernel<Format, Shape<kInTeams, 2, 1, 16, 2>>;
  } else if (Large::Tiles(problem).count() < multiprocessors / 2) {
    return sm80::launch_kernel<Format, Shape<kInTeams, 2, 2, 32, 1>>;
  }
  return sm80::launch_kernel<Format, Large>;
}

}  // namespace

void run_sm80(const NarrowProblem& problem, int multiprocessors, cudaStream_t stream) {
  with_format(problem, [&]<typename Format>() {
    choose<Format>(problem, multiprocessors)(problem, stream);
  });
}

}  // namespace trtstack::cuda::weight_only
