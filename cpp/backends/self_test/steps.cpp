#include "backends/self_test/steps.h"

#include <algorithm>
#include <array>
#include <limits>

#include "backends/self_test/adapters.h"
#include "backends/self_test/random_plan.h"
#include "support/arithmetic.h"

namespace trtstack::self_test {
namespace {

// On either side of each height of tile.
constexpr std::array kRowCounts{1, 7, 16, 29, 64, 100, 250, 515, 1100, 4100};
constexpr std::array kEmulatedRowCounts{1, kRowPeriod, 20, 70};
constexpr double kMostValues = 0x1p25;            // in an operand
constexpr double kMostEmulatedProducts = 0x1p24;  // in a step

Steps row_steps(const Case& test, bool is_emulated) {
  double width = 0;
  double products = 0;
  for (const Operation& operation : test.operations) {
    const Operands operands = operands_of(operation);
    const double inputs = operands.inputs.back().width;
    const double outputs = operands.outputs.front().width;
    const bool multiplies = std::holds_alternative<LinearOp>(operation.op);
    width = std::max({width, inputs, outputs});
    products += multiplies ? inputs * outputs : 0;
  }
  const double most = std::min(kMostValues / width, is_emulated && products > 0
                                                        ? kMostEmulatedProducts / products
                                                        : std::numeric_limits<double>::infinity());
  Steps steps{.has_independent_rows = true};
  for (const int rows : is_emulated ? std::span<const int>(kEmulatedRowCounts) : kRowCounts) {
    if (rows <= kRowPeriod || rows <= most) steps.batches.push_back(plain_batch(rows));
  }
  return steps;
}

// Two more steps of the last one's sequences, with drafts. The second is placed by the device,
// since the first slice's second draft is rejected and so is the third slice's only one.
void add_drafting_steps(Steps& steps, std::array<int, 3> done, int sequence_blocks) {
  constexpr std::array kDrafts{2, 0, 1};
  const Batch last = steps.batches.back();
  for (const bool follows : {false, true}) {
    Batch& batch = steps.batches.emplace_back();
    std::vector<BlockId>& table = batch.block_tables.emplace_back();
    for (int sequence = 0; sequence < 3; ++sequence) {
      const auto first = static_cast<int>(batch.tokens.size());
      const int drafts = kDrafts[follows ? 2 - sequence : sequence];
      batch.slices.push_back({first, drafts + 1, done[sequence], static_cast<int>(table.size())});
      batch.links.push_back({first, drafts + 1, drafts, first, 0,
                             follows && kDrafts[sequence] > 0 ? sequence : kNone});
      done[sequence] += drafts + 1;
      table.push_back(last.block_tables.front()[last.slices[sequence].first_block]);
      for (int block = 1; block < sequence_blocks; ++block) table.push_back(3 * block + sequence);
      for (int row = first; row <= first + drafts; ++row) {
        batch.tokens.push_back(0);
        batch.output_rows.push_back(row);
        batch.samples.push_back({.output = row, .given_token = row == 0 ? 0 : 1});
      }
    }
  }
}

// Three sequences, whose blocks are interleaved. They go through prefill, a second chunk, a short
// slice and decode; the longest has a context of several segments.
Steps attention_steps(int longest, std::size_t num_groups = 1, bool has_drafts = false) {
  const std::array<std::array<int, 3>, 4> lengths{
      {{longest - 40, 35, 1}, {40, 1, 2}, {5, 3, 1}, {1, 1, 1}}};
  const int sequence_blocks = ceil_div(longest + 11, kBlockTokens);
  Steps steps{.num_blocks = 3 * sequence_blocks + 1};
  const BlockId spare = steps.num_blocks - 1;
  std::array<int, 3> done{};
  for (const auto& step : lengths) {
    Batch& batch = steps.batches.emplace_back();
    std::vector<BlockId>& table = batch.block_tables.emplace_back();
    for (int sequence = 0; sequence < 3; ++sequence) {
      batch.slices.push_back({static_cast<int>(batch.tokens.size()), step[sequence], done[sequence],
                              static_cast<int>(table.size())});
      batch.tokens.resize(batch.tokens.size() + step[sequence]);
      done[sequence] += step[sequence];
      for (int block = 0; block * kBlockTokens < done[sequence]; ++block) {
        table.push_back(3 * block + sequence);
      }
    }
  }
  // The last step reads a block from its copy.
  Batch& last = steps.batches.back();
  BlockId& copied = last.block_tables.front()[last.slices[1].first_block];
  for (std::size_t group = 0; group < num_groups; ++group) {
    last.block_copies.push_back({static_cast<std::int32_t>(group), copied, spare});
  }
  copied = spare;
  if (has_drafts) add_drafting_steps(steps, done, sequence_blocks);
  for (Batch& batch : steps.batches) {
    batch.block_tables.assign(num_groups, std::vector(batch.block_tables.front()));
  }
  return steps;
}

// Three sequences. The first leaves a snapshot from which the third starts, and the second has
// drafts, of which one stays. The step of three single tokens is padded.
Steps recurrent_steps(int longest) {
  struct Run {
    int num_tokens;
    StateSlot source;
    StateSlot destination;
  };
  using Slice = std::vector<Run>;
  const std::array<std::vector<Slice>, 4> runs{{
      {{{longest, kNoState, 3}, {2, 3, 0}}, {{1, kNoState, 1}}},
      {{{5, 0, 0}}, {{1, 1, 1}, {1, 1, 4}, {1, 4, 5}}, {{2, 3, 2}}},
      {{{1, 0, 0}}, {{4, 4, 1}}, {{1, 2, 2}}},
      {{{1, 0, 5}}, {{1, 1, 1}}, {{1, 2, 2}}},
  }};
  Steps steps{.num_blocks = 6};
  for (const std::vector<Slice>& slices : runs) {
    Batch& batch = steps.batches.emplace_back();
    int token = 0;
    for (const Slice& slice : slices) {
      batch.slices.push_back({.first_token = token});
      for (const auto& [num_tokens, source, destination] : slice) {
        batch.state_runs.push_back({token, num_tokens, source, destination});
        batch.slices.back().num_tokens += num_tokens;
        token += num_tokens;
      }
    }
    batch.tokens.resize(token);
  }
  // So that the limits allow a graph of four rows.
  steps.batches.push_back({.tokens = Tokens(4)});
  for (int row = 0; row < 4; ++row) {
    steps.batches.back().slices.push_back({row, 1});
    steps.batches.back().state_runs.push_back({row, 1, row == 0 ? 5 : row, row});
  }
  return steps;
}

Batch sampled_batch(std::int32_t rows) {
  Batch batch = plain_batch(rows);
  for (std::int32_t row = 0; row < rows; ++row) {
    batch.output_rows.push_back(row);
    batch.samples.push_back({.output = row});
  }
  return batch;
}

// For the sampler, a second step embeds what a first one has sampled.
Steps embedding_steps(const Case& test) {
  Batch embedded = plain_batch(kEmbeddedPositions);
  Random random(2);
  for (std::int32_t& token : embedded.tokens) token = random.below(test.vocab_size);
  if (const auto* op = test.only<EmbeddingOp>(); op != nullptr && op->second_text_bias) {
    for (std::int32_t& token : embedded.tokens) token += random.below(2) * EmbeddingOp::kSecondText;
  }
  if (!test.is_sampler) return {{embedded}};
  Batch sampled = sampled_batch(2);
  for (SampleSpec& spec : sampled.samples) spec.given_token = test.vocab_size / 2 + spec.output;
  embedded.forwarded_tokens = {{3, 1}, {5, 0}};
  return {{sampled, embedded}};
}

Steps selection_steps() {
  Batch batch = plain_batch(40);
  batch.output_rows = {0, 6, 7, 39};
  return {{batch}};
}

// Whole texts, which start and end on either side of the tiles' edges. The last step is padded.
Steps text_steps(int longest) {
  Steps steps;
  for (const auto& lengths : {std::vector{3, longest, 1, 17}, std::vector{1, 1, 1}}) {
    Batch& batch = steps.batches.emplace_back();
    for (const int length : lengths) {
      const auto first = static_cast<int>(batch.tokens.size());
      batch.slices.push_back({first, length});
      batch.output_rows.push_back(first + length / 8);
      batch.tokens.resize(first + length);
    }
  }
  return steps;
}

// Each setting alone, with several seeds.
Steps sampler_steps(std::int32_t vocab_size, bool is_emulated) {
  constexpr std::int32_t kRows = 4;
  Batch batch = sampled_batch(kRows);
  Random random(3);
  for (std::int32_t token = 0; token < vocab_size; token += 1 + vocab_size / 300) {
    const float bias = token % 5 == 0 ? -std::numeric_limits<float>::infinity() : 3;
    batch.adjustments.push_back({token, bias, random.below(3), random.below(2) == 0});
  }
  batch.masks.resize(ceil_div(vocab_size, 32));
  for (std::uint32_t& word : batch.masks) word = static_cast<std::uint32_t>(random.bits());
  const std::array<SampleSpec, 8> settings{{
      {.temperature = 1.3F},
      {.temperature = 3, .top_k = 4},
      {.temperature = 1, .top_p = 0.3F},
      {.temperature = 2, .min_p = 0.6F},
      {.temperature = 0.8F, .top_k = 50, .top_p = 0.9F, .num_alternatives = 20},
      {.repetition_penalty = 1.2F,
       .presence_penalty = 0.4F,
       .frequency_penalty = 0.3F,
       .num_adjustments = static_cast<std::int32_t>(batch.adjustments.size())},
      {.temperature = 1, .first_mask_word = 0},
      {.given_token = vocab_size - 1},
  }};
  const int seeds = is_emulated && vocab_size > 4096 ? 1 : 4 * kRows;
  for (SampleSpec spec : settings) {
    for (int seed = 0; seed < seeds; ++seed) {
      spec.output = seed % kRows;
      spec.seed = random.bits();
      spec.position = seed;
      spec.want_log_prob = true;
      batch.samples.push_back(spec);
    }
  }
  return {{batch}};
}

Steps merging_steps(const MergeRowsOp& op) {
  constexpr int kOutputs = 5;
  Batch batch = plain_batch(kOutputs * op.count);
  batch.output_rows.resize(kOutputs);
  return {{batch}};
}

// Each longer slice gets an image near its end, and every token a place of its own on each axis.
void add_images(const Case& test, Batch& batch) {
  constexpr int kMostTokens = 12;
  const auto* reader = test.only<ImageInputOp>();
  const std::size_t width = reader != nullptr ? kUnreadImageColumns + reader->output.width : 0;
  Random random(4);
  for (const SequenceSlice& slice : batch.slices) {
    const int count = std::min(slice.num_tokens - 1, kMostTokens);
    if (count == 0 || !batch.links.empty()) continue;  // a draft is never part of an image
    const auto rows = std::make_shared<std::vector<float>>(random.uniform(count * width, -1, 1));
    batch.image_runs.push_back(
        {slice.first_token + slice.num_tokens - 1 - count, count, {rows, rows->data()}});
  }
  if (!has_rope_axes({.operations = test.operations})) return;
  batch.rope_positions.resize(batch.tokens.size());
  for (RopePosition& position : batch.rope_positions) {
    for (std::int32_t& part : position) part = random.below(100);
  }
}

bool is_of_images(const Case& test) {
  return test.only<ImageInputOp>() != nullptr || has_rope_axes({.operations = test.operations}) ||
         (test.kv_group && test.kv_group->lookahead > 0);
}

Steps steps_of_text(const Case& test, bool is_emulated) {
  if (test.has_adapters) return adapter_steps(test, is_emulated);
  if (const auto* op = test.only<MergeRowsOp>()) return merging_steps(*op);
  if (test.only<ImageInputOp>() != nullptr) return {{plain_batch(20)}};
  if (test.only<EmbeddingOp>() != nullptr) return embedding_steps(test);
  if (test.is_sampler) return sampler_steps(test.vocab_size, is_emulated);
  if (test.kv_group && std::holds_alternative<AttentionOp>(test.operations.front().op))
    return attention_steps(is_emulated ? 257 : 1100, 1, /*has_drafts=*/true);
  std::size_t latent_layers = 0;  // each gets a group of its own
  for_each_field<LatentLayer>(test.operations,
                              [&](const LatentLayer&, FieldUse) { ++latent_layers; });
  if (test.only<IndexerOp>() != nullptr) return attention_steps(is_emulated ? 41 : 1100);
  if (latent_layers > 0) return attention_steps(is_emulated ? 41 : 600, latent_layers);
  if (test.only<ConvolutionOp>() != nullptr || test.only<ScanOp>() != nullptr) {
    return recurrent_steps(is_emulated ? 11 : 600);
  }
  if (test.only<PickExpertsOp>() != nullptr) return embedding_steps(test);
  if (test.only<EncoderAttentionOp>() != nullptr || test.only<PoolOp>() != nullptr) {
    return text_steps(is_emulated ? 133 : 1100);
  }
  if (test.only<SelectRowsOp>() != nullptr) return selection_steps();
  const auto* elementwise = test.only<ElementwiseOp>();
  if (elementwise != nullptr && elementwise->reads_positions()) return {{plain_batch(70)}};
  // Its samples come from the ranks' gathered logits.
  if (test.ranks > 1) return {{sampled_batch(1), sampled_batch(is_emulated ? 20 : 300)}};
  return row_steps(test, is_emulated);
}

}  // namespace

Steps steps_for(const Case& test, bool is_emulated) {
  Steps steps = steps_of_text(test, is_emulated);
  if (!is_of_images(test)) return steps;
  for (Batch& batch : steps.batches) add_images(test, batch);
  return steps;
}

Batch plain_batch(std::int32_t rows) { return {.tokens = Tokens(rows), .slices = {{0, rows}}}; }

StepLimits limits_for(const std::vector<Batch>& batches) {
  StepLimits limits{.tokens_per_block = kBlockTokens};
  const auto raise = [](std::int32_t& limit, std::size_t count) {
    limit = std::max(limit, static_cast<std::int32_t>(count));
  };
  for (const Batch& batch : batches) {
    raise(limits.max_slices, batch.slices.size());
    raise(limits.max_tokens, batch.tokens.size());
    raise(limits.max_outputs,
          std::max({batch.slices.size(), batch.output_rows.size(), batch.samples.size()}));
    for (const SequenceSlice& slice : batch.slices) {
      raise(limits.max_seq_len, slice.start_position + slice.num_tokens);
    }
  }
  return limits;
}

}  // namespace trtstack::self_test
