// Picks among kernels that give the same bits and differ in their tiles.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "common/gemm_problem.h"

namespace trtstack::cuda {

inline int count_tiles(const GemmProblem& problem, int rows, int columns) {
  return (problem.rows + rows - 1) / rows * ((problem.n + columns - 1) / columns);
}

template <typename Launch>
struct TileChoice {
  int rows;
  int columns;
  double time;  // that a multiprocessor takes for one tile, relative to the other choices
  Launch launch;
};

// The choice whose busiest multiprocessor finishes first.
template <typename Launch>
Launch fastest(const GemmProblem& problem, int multiprocessors,
               std::initializer_list<TileChoice<Launch>> choices) {
  const auto total_time = [&](const TileChoice<Launch>& choice) {
    const int rounds =
        (count_tiles(problem, choice.rows, choice.columns) - 1) / multiprocessors + 1;
    return rounds * choice.time;
  };
  const auto faster = [&](const auto& a, const auto& b) { return total_time(a) < total_time(b); };
  return std::min(choices, faster).launch;
}

}  // namespace trtstack::cuda
