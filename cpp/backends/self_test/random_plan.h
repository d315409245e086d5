// A case as a plan with random constants. Its GPU and CPU forms compute the same function.
#pragma once

#include "backends/self_test/case.h"
#include "backends/self_test/random_data.h"

namespace trtstack::self_test {

enum class Side : std::uint8_t { kGpu, kCpu };

// A last product's outputs repeat after this many, and the CPU computes only these. It is 37
// fragments, so no tile's width divides it, and an output in another's place differs from it.
inline constexpr std::int32_t kOutputPeriod = 592;
// The most positions that an embedding has.
inline constexpr std::int32_t kEmbeddedPositions = 64;
// Of an image's rows, before those that the operation reads.
inline constexpr std::int32_t kUnreadImageColumns = 8;

struct RandomPlan {
  Plan plan;
  Bytes constants;
  std::vector<Value> inputs;   // that no operation writes
  std::vector<Value> outputs;  // that no operation reads
};

// An engine's own scalars give way to these, at which each feature changes the result.
inline constexpr float kEpsilon = 0.05F;
inline constexpr float kSoftCap = 2;

// A plan in the making.
struct Planner {
  const Case& test;
  bool on_gpu;
  bool is_last = false;  // whether the operation being filled is
  Random random{1};
  RandomPlan result;

  // On the GPU its rows repeat after `distinct`, and on the CPU it has no more.
  void fill(Weight& weight, std::int32_t distinct);
  Constant floats(std::size_t count, float low, float high);
  void fill(Rope& rope);
  Constant store(const Bytes& bytes);
};

RandomPlan make_plan(const Case& test, Side side, int rank);

}  // namespace trtstack::self_test
