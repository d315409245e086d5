// Batch::links on the device, and the rows of a draft head's passes. Pointers are the device's.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "common/half_type.h"
#include "runtime/batch.h"

namespace trtstack::cuda {

struct LinkArguments {
  const SliceLink* links = nullptr;
  int num_slices = 0;
  std::int32_t* tokens = nullptr;
  StateRun* row_runs = nullptr;  // null unless each row has a run of its own
  Verdict* verdicts = nullptr;   // [slices]: the step before's, until this one is judged
};

struct ResumeArguments {
  LinkArguments step;
  std::int32_t* positions = nullptr;
  std::int32_t* rope_positions = nullptr;  // [tokens, 3], for a RoPE with axes
  SampleSpec* specs = nullptr;
  const SampledToken* guesses = nullptr;  // [depth, num_guessers], of the step before
  int num_guessers = 0;
};

// As LinkFollower::resume.
void launch_resume_slices(const ResumeArguments& arguments, cudaStream_t stream);

struct JudgeArguments {
  LinkArguments step;
  const SampledToken* samples = nullptr;
  // These two are null without a draft head.
  std::int32_t* next_tokens = nullptr;   // [tokens]: what follows each
  std::int32_t* guesser_rows = nullptr;  // [guessers]: the last row of its slice that stays
};

// As LinkFollower::judge.
void launch_judge_slices(const JudgeArguments& arguments, cudaStream_t stream);

// Each row of a head's pass comes from a row of the model's step.
struct HeadRowArguments {
  int depth = 0;       // 0 in the first pass, and then the guesses so far; 1 for a block
  int block_size = 0;  // 0 but in the pass of a block
  int mask_token = 0;
  int num_guessers = 0;
  int real_rows = 0;
  int rows = 0;  // with padding
  int real_outputs = 0;
  int outputs = 0;

  const std::int32_t* step_positions = nullptr;
  const std::int32_t* next_tokens = nullptr;
  const std::int32_t* guesser_rows = nullptr;
  const SampledToken* guesses = nullptr;
  const SampleSpec* guess_specs = nullptr;  // [guessers]

  std::int32_t* tokens = nullptr;
  std::int32_t* positions = nullptr;
  std::int32_t* sources = nullptr;  // [rows]: the model's row, or kNone for padding
  std::int32_t* output_rows = nullptr;
  std::int32_t* real_counts = nullptr;  // [2]
  SampleSpec* specs = nullptr;          // [real_outputs]
};

void launch_head_rows(const HeadRowArguments& arguments, cudaStream_t stream);

// tables[row] = step_tables[sources[row]], or `null_table` for padding.
void launch_head_tables(std::int32_t* tables, const std::int32_t* step_tables,
                        const std::int32_t* sources, int rows, std::int32_t null_table,
                        cudaStream_t stream);

// See SpreadLogitsOp.
struct SpreadArguments {
  HalfType type = HalfType::kFloat16;
  int rows = 0;
  int input_width = 0;
  int width = 0;
  float absent = 0;
  const float* columns = nullptr;
  const void* input = nullptr;
  float* output = nullptr;
};

void launch_spread_logits(const SpreadArguments& arguments, cudaStream_t stream);

}  // namespace trtstack::cuda
