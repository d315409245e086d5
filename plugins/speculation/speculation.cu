#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/ptx.cuh"
#include "speculation/speculation.h"

namespace trtstack::cuda {
namespace {

constexpr int kThreads = 128;  // more than a slice has drafts

__device__ __forceinline__ int grid_index() {
  return static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
}

// A block for each slice, and a thread for each of its rows.
__global__ void resume_slices_kernel(const ResumeArguments args) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const SliceLink link = args.step.links[blockIdx.x];
  const int i = static_cast<int>(threadIdx.x);
  const int row = link.first_token + i;
  if (i > link.num_drafts) return;
  if (i > 0 && link.previous_guesser != kNone) {
    args.step.tokens[row] = args.guesses[(i - 1) * args.num_guessers + link.previous_guesser].token;
  }
  if (link.previous == kNone) return;
  const Verdict verdict = args.step.verdicts[link.previous];
  args.positions[row] -= verdict.num_rejected;
  for (int axis = 0; axis < 3 && args.rope_positions != nullptr; ++axis) {
    args.rope_positions[3 * row + axis] -= verdict.num_rejected;
  }
  args.specs[link.first_sample + i].position -= verdict.num_rejected;
  if (i > 0) return;
  args.step.tokens[row] = verdict.token;
  if (args.step.row_runs != nullptr) args.step.row_runs[row].source = verdict.state;
}

// A block for each slice.
__global__ void judge_slices_kernel(const JudgeArguments args) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const SliceLink link = args.step.links[blockIdx.x];
  const int end = link.first_token + link.num_tokens;
  if (threadIdx.x == 0) {
    const Verdict verdict = judge_drafts(link, args.step.tokens, args.samples, args.step.row_runs);
    args.step.verdicts[blockIdx.x] = verdict;
    if (link.guesser != kNone) args.guesser_rows[link.guesser] = end - 1 - verdict.num_rejected;
  }
  if (args.next_tokens == nullptr) return;
  for (int row = link.first_token + static_cast<int>(threadIdx.x); row < end; row += kThreads) {
    args.next_tokens[row] = token_after(link, row, args.step.tokens, args.samples);
  }
}

// Padding holds token 0 at position 0, as in the model's step.
__device__ __forceinline__ void lay_out_row(const HeadRowArguments& args, int row) {
  int source = kNone;
  int token = 0;
  int position = 0;
  if (row < args.real_rows) {
    const int place = args.block_size > 0 ? row % args.block_size : 0;
    source = args.depth == 0 ? row : args.guesser_rows[row / max(args.block_size, 1)];
    position = args.step_positions[source] + args.depth + place;
    if (args.depth > 0 && args.block_size == 0) {
      token = args.guesses[(args.depth - 1) * args.num_guessers + row].token;
    } else {
      token = place > 0 ? args.mask_token : args.next_tokens[source];
    }
  }
  args.sources[row] = source;
  args.tokens[row] = token;
  args.positions[row] = position;
}

__device__ __forceinline__ void lay_out_output(const HeadRowArguments& args, int output) {
  int row = 0;
  if (output < args.real_outputs) {
    const int guesser = output % args.num_guessers;
    const int source = args.guesser_rows[guesser];
    const int depth = args.block_size > 0 ? output / args.num_guessers : args.depth;
    row = args.depth == 0 ? source : guesser;
    if (args.block_size > 0) row = guesser * args.block_size + 1 + depth;
    SampleSpec spec = args.guess_specs[guesser];
    spec.output = output;
    spec.position = args.step_positions[source] + 2 + depth;
    args.specs[output] = spec;
  }
  args.output_rows[output] = row;
}

__global__ void head_rows_kernel(const HeadRowArguments args) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int index = grid_index();
  if (index < args.rows) lay_out_row(args, index);
  if (index < args.outputs) lay_out_output(args, index);
  if (index < 2) args.real_counts[index] = index == 0 ? args.real_rows : args.real_outputs;
}

__global__ void head_tables_kernel(std::int32_t* tables, const std::int32_t* step_tables,
                                   const std::int32_t* sources, int rows, std::int32_t null_table) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int row = grid_index();
  if (row < rows) tables[row] = sources[row] == kNone ? null_table : step_tables[sources[row]];
}

template <typename T>
__global__ void spread_logits_kernel(const SpreadArguments args) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int token = grid_index();
  if (token >= args.width) return;
  const float column = args.columns[token];
  const bool is_there = column >= 1 && column <= static_cast<float>(args.input_width);
  const std::int64_t row = blockIdx.y;
  const T* input = static_cast<const T*>(args.input) + row * args.input_width;
  args.output[row * args.width + token] =
      is_there ? to_float(input[static_cast<int>(column) - 1]) : args.absent;
}

}  // namespace

void launch_resume_slices(const ResumeArguments& arguments, cudaStream_t stream) {
  launch(resume_slices_kernel, {dim3(arguments.step.num_slices), dim3(kThreads)}, stream,
         arguments);
}

void launch_judge_slices(const JudgeArguments& arguments, cudaStream_t stream) {
  launch(judge_slices_kernel, {dim3(arguments.step.num_slices), dim3(kThreads)}, stream, arguments);
}

void launch_head_rows(const HeadRowArguments& arguments, cudaStream_t stream) {
  launch(head_rows_kernel, {dim3(ceil_div(arguments.rows, kThreads)), dim3(kThreads)}, stream,
         arguments);
}

void launch_head_tables(std::int32_t* tables, const std::int32_t* step_tables,
                        const std::int32_t* sources, int rows, std::int32_t null_table,
                        cudaStream_t stream) {
  launch(head_tables_kernel, {dim3(ceil_div(rows, kThreads)), dim3(kThreads)}, stream, tables,
         step_tables, sources, rows, null_table);
}

void launch_spread_logits(const SpreadArguments& arguments, cudaStream_t stream) {
  const dim3 grid(ceil_div(arguments.width, kThreads), arguments.rows);
  dispatch(arguments.type, [&]<typename T>() {
    launch(spread_logits_kernel<T>, {grid, dim3(kThreads)}, stream, arguments);
  });
}

}  // namespace trtstack::cuda
