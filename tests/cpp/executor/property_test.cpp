// Random engines and traffic. Every request must end once and equal its solo run, and every block
// must come back; the harness and the fake runner do the checking.
#include <algorithm>
#include <array>
#include <random>

#include "fake_store.h"
#include "harness.h"
#include "reference.h"

namespace trtstack::testing {
namespace {

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}
  std::int32_t between(std::int32_t low, std::int32_t high) {
    return low + static_cast<std::int32_t>(engine_() % (high - low + 1));
  }
  bool one_in(std::int32_t n) { return between(1, n) == 1; }
  TokenId token() { return between(0, kPoisonToken - 1); }

 private:
  std::mt19937_64 engine_;
};

void add_random_speculation(Dice& dice, Setup& setup) {
  setup.config.speculative_config = {.max_draft_len = dice.between(1, 6),
                                     .adaptive = dice.one_in(5)};
  setup.max_outputs += dice.between(0, 12);
  if (setup.steps_in_flight > 1 && !dice.one_in(5)) setup.max_rows_ahead = dice.between(4, 40);
  if (dice.one_in(2)) {
    const std::int32_t block = dice.one_in(3) ? dice.between(2, 6) : 0;
    setup.draft_head = {dice.between(1, 8), block > 0 ? block - 1 : kMaxDraftLength, block};
    return;
  }
  if (dice.one_in(3)) return;
  setup.draft = {.tokens_per_block = 1 << dice.between(0, 3),
                 .num_blocks = dice.between(6, 100),
                 .max_slices = dice.between(1, 8),
                 .max_tokens = dice.between(8, 60),
                 .max_seq_len = dice.between(30, 90),
                 .wrong_every = dice.between(0, 7)};
}

// A host tier of the least size keeps forgetting blocks.
void add_random_tiers(Dice& dice, FakeStoreState& store, KvCacheConfig& config) {
  if (dice.one_in(2)) {
    store.faulty_every = dice.between(0, 3) * 6;
    config.store_url = serve_fake_store(store);
    if (dice.one_in(2)) return;
  }
  config.host_cache_size = dice.one_in(2) ? 8192 : 1 << 20;
}

Setup random_setup(Dice& dice, FakeStoreState& store) {
  Setup setup{.steps_in_flight = dice.between(1, 2),
              .tokens_per_block = 1 << dice.between(0, 3),
              .pools = {},
              .max_slices = dice.between(1, 8),
              .max_tokens = dice.between(2, 40),
              .max_seq_len = 64};
  setup.max_outputs = setup.max_slices + dice.between(0, 6);
  for (std::int32_t g = dice.between(1, 2); g > 0; --g) {
    KvPoolInfo& pool = setup.pools.emplace_back();
    pool.num_blocks = dice.between(16, dice.one_in(3) ? 300 : 70) / setup.tokens_per_block;
    if (dice.one_in(3)) pool.window = dice.between(2, 20);
    if (dice.one_in(3)) pool.num_kept_blocks = dice.between(0, pool.num_blocks);
  }
  ExecutorConfig& config = setup.config;
  config.scheduler_config = {static_cast<CapacitySchedulerPolicy>(dice.between(1, 4) % 3),
                             static_cast<ContextChunkingPolicy>(dice.between(0, 1))};
  config.kv_cache_config.enable_block_reuse = !dice.one_in(5);
  config.kv_cache_config.enable_partial_reuse = dice.one_in(2);
  config.enable_chunked_context = !dice.one_in(5);
  if (dice.one_in(2)) add_random_speculation(dice, setup);
  if (config.kv_cache_config.enable_block_reuse && dice.one_in(2)) {
    add_random_tiers(dice, store, config.kv_cache_config);
  }
  if (dice.one_in(3)) setup.max_short_length = dice.between(1, 45);
  return setup;
}

// Half of the pools are tight.
void add_random_state(Dice& dice, Setup& setup) {
  const auto pool = [&](std::int32_t least) {
    return StatePoolInfo{dice.between(1, 8), dice.between(least, dice.one_in(2) ? 3 : 40)};
  };
  KvCacheConfig& cache = setup.config.kv_cache_config;
  const bool needs_snapshots =
      setup.config.speculative_config || cache.host_cache_size || cache.store_url;
  setup.state_pool = pool(needs_snapshots ? 1 : 0);
  if (setup.draft && !dice.one_in(3)) setup.draft->state_pool = pool(0);
  cache.enable_partial_reuse = false;
  if (cache.host_cache_size) *cache.host_cache_size += 4096;
}

// In no order, with repeats, and with words that end in other words.
void add_long_lists(Dice& dice, Request& request) {
  for (std::vector<Tokens>* words : {&request.stop_words, &request.bad_words}) {
    for (std::int32_t i = 0; i < 30; ++i) {
      const Tokens pair = {dice.token(), dice.token()};
      words->insert(words->end(), {pair, {dice.token(), pair[0], pair[1]}, pair});
      words->push_back({dice.token(), pair[0], dice.token()});
    }
  }
  for (std::int32_t i = 0; i < 5; ++i) request.end_ids.push_back(dice.token());
}

void add_random_sampling(Dice& dice, Request& request) {
  SamplingConfig& config = request.sampling_config;
  if (dice.one_in(2)) config = {.top_k = dice.between(0, 5), .seed = dice.between(0, 3)};
  if (dice.one_in(5)) config.num_return_sequences = dice.between(2, 6);
  if (dice.one_in(4)) config.min_tokens = dice.between(0, request.max_tokens + 2);
  if (dice.one_in(5)) config.repetition_penalty = 1.7F;
  if (dice.one_in(5)) config.presence_penalty = 0.8F;
  if (dice.one_in(5)) config.frequency_penalty = -0.3F;
  if (dice.one_in(2)) request.end_ids = {dice.token(), dice.token()};
  if (dice.one_in(4)) request.stop_words = {{dice.token()}, {dice.token(), dice.token()}};
  if (dice.one_in(4)) request.logit_bias = {{dice.token(), 1.5F}, {dice.token(), -3.0F}};
  if (dice.one_in(5)) {
    const TokenId favourite = dice.token();
    request.logit_bias[favourite] = 3;
    request.bad_words = {{dice.token()}, {favourite, favourite}, {dice.token(), favourite}};
  }
  if (dice.one_in(8)) add_long_lists(dice, request);
}

void add_random_outputs(Dice& dice, Request& request) {
  request.client_id = dice.between(0, 9);
  request.streaming = dice.one_in(2);
  request.return_all_generated_tokens = dice.one_in(6);
  request.output_config = {.exclude_input_from_output = dice.one_in(2),
                           .return_log_probs = dice.one_in(2),
                           .return_context_logits = dice.one_in(8),
                           .return_generation_logits = dice.one_in(5)};
  if (dice.one_in(4)) request.output_config.top_log_probs = dice.between(0, 3);
  if (dice.one_in(6)) request.output_config.prompt_log_probs = dice.between(0, 2);
}

// Prompts are cut from earlier conversations, so they share prompts and generated tokens.
Request random_request(Dice& dice, const std::vector<Tokens>& conversations, std::int32_t longest) {
  Tokens prompt = conversations[dice.between(0, static_cast<int>(conversations.size()) - 1)];
  if (!dice.one_in(3)) prompt.resize(dice.between(1, static_cast<int>(prompt.size())));
  for (auto i = dice.one_in(3) ? 0 : dice.between(1, 9); i > 0; --i) prompt.push_back(dice.token());
  prompt.resize(std::min<std::size_t>(prompt.size(), longest));
  if (dice.one_in(40)) prompt[prompt.size() / 2] = kPoisonToken;

  Request request = request_for(prompt, dice.between(1, 30));
  add_random_sampling(dice, request);
  add_random_outputs(dice, request);
  if (dice.one_in(3)) request.priority = static_cast<float>(dice.between(0, 4)) / 4;
  if (dice.one_in(5)) {
    request.guided_decoding_params = {GuideType::kRegex, std::to_string(dice.between(0, 5))};
  }
  if (dice.one_in(8)) request.cache_salt = "tenant";
  if (dice.one_in(4)) request.kv_transfer = static_cast<KvTransfer>(dice.between(1, 2));
  if (dice.one_in(12)) request.allotted_time = std::chrono::milliseconds(dice.between(0, 2));
  return request;
}

// For traffic with draws on the host. Half of its requests are left as they are.
void add_random_search(Dice& dice, std::int32_t max_beam_width, Request& request) {
  SamplingConfig& config = request.sampling_config;
  if (dice.one_in(5)) config.no_repeat_ngram_size = dice.between(1, 3);
  if (dice.one_in(5)) request.logits_post_processor = ban_and_favour;
  if (max_beam_width == 1 || dice.one_in(2)) return;
  config.beam_width = dice.between(2, std::min(max_beam_width, 5));
  if (config.num_return_sequences) config.num_return_sequences = dice.between(1, config.beam_width);
  config.length_penalty = static_cast<float>(dice.between(-1, 4)) / 2;
  config.early_stopping = dice.between(0, 2);
  request.max_tokens = std::min(request.max_tokens, 16);
  request.return_all_generated_tokens |= request.streaming;
  request.guided_decoding_params.reset();
}

// Arrivals and cancellations are tied to steps, so that a seed replays (deadlines and other
// threads' timing aside).
void run_random_wave(Dice& dice, const Setup& setup, Harness& harness,
                     std::vector<Tokens>& conversations, bool has_beams) {
  const ExecutorLimits limits = harness.executor().limits();
  const std::int32_t longest = std::min(
      limits.max_seq_len - 1, setup.config.enable_chunked_context ? 50 : limits.max_num_tokens);
  const auto now = static_cast<std::int32_t>(harness.batches().size());
  std::vector<Request> at_once;
  for (std::int32_t i = 0; i < 10; ++i) {
    Request request = random_request(dice, conversations, longest);
    if (has_beams) add_random_search(dice, limits.max_beam_width, request);
    if (const SoloRun solo =
            run_solo(request, 0, setup.pools, limits.max_seq_len, setup.max_short_length);
        !solo.fails) {
      Tokens& text = conversations.emplace_back(request.input_token_ids);
      text.insert(text.end(), solo.generated.begin(), solo.generated.end());
    }
    const std::int32_t step = now + dice.between(1, 30);
    if (i == 0 || dice.one_in(2)) {
      at_once.push_back(request);
    } else {
      harness.at_submit(step, [&harness, request] { harness.enqueue(request); });
    }
    const RequestId victim = dice.between(1, 30);
    if (dice.one_in(3)) {
      harness.at_submit(step, [&harness, victim] { harness.executor().cancel_request(victim); });
    } else if (dice.one_in(3)) {
      harness.at_collect(step,
                         [&harness, victim] { harness.executor().cancel_sequence(victim, 0); });
    }
  }
  harness.enqueue_all(at_once);
  harness.finish();
}

// Returns the damaged blocks that were fetched. Beams fetch few, and timing decides which.
std::int64_t run_random_traffic(std::uint64_t first_seed, std::uint64_t num_seeds,
                                bool is_hybrid = false, bool has_beams = false) {
  std::int64_t preemptions = 0;
  std::int64_t reused_blocks = 0;
  std::int64_t fetched_blocks = 0;
  std::int64_t damaged_blocks = 0;
  std::array<SpecDecodingStats, 3> drafts;  // looked up, from a model, and from a head
  for (std::uint64_t seed = first_seed; seed < first_seed + num_seeds; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    FakeStoreState store;
    Setup setup = random_setup(dice, store);
    if (is_hybrid) add_random_state(dice, setup);
    Harness harness(setup);
    std::vector<Tokens> conversations = {prompt_of(30, 0), prompt_of(12, 1)};
    for (int wave = 0; wave < 3; ++wave)
      run_random_wave(dice, setup, harness, conversations, has_beams);
    harness.check_all_against_solo();

    // Beams that these small pools cannot hold take turns under any policy.
    if (!has_beams && setup.config.scheduler_config.capacity_scheduler_policy !=
                          CapacitySchedulerPolicy::kMaxUtilization) {
      REQUIRE(harness.preemptions() == 0);
    }
    preemptions += harness.preemptions();
    reused_blocks += harness.stats().back().kv_cache_stats.reused_blocks;
    for (const KvTierStats& tier : harness.stats().back().kv_tier_stats) {
      fetched_blocks += tier.hit_blocks;
      damaged_blocks += tier.damaged_blocks;
    }
    const SpecDecodingStats& drafted = harness.stats().back().spec_decoding_stats;
    SpecDecodingStats& sum = drafts[(setup.draft ? 1 : 0) + (setup.draft_head ? 2 : 0)];
    sum.num_draft_tokens += drafted.num_draft_tokens;
    sum.num_accepted_tokens += drafted.num_accepted_tokens;

    // No reservation has leaked if the longest sequence still runs.
    harness.run(request_for({0}, setup.max_seq_len));
  }
  CHECK(preemptions > 0);
  CHECK(reused_blocks > 0);
  CHECK(fetched_blocks > 0);
  if (!has_beams) CHECK(damaged_blocks > 0);
  for (const auto& [drafted, accepted] : drafts) {
    CHECK((accepted > 0 || has_beams));  // which leave too few sequences to draft for
    CHECK(accepted < drafted);
  }
  return damaged_blocks;
}

}  // namespace

TEST_CASE("random traffic equals solo runs") { run_random_traffic(0, 150); }

TEST_CASE("much random traffic equals solo runs" * doctest::test_suite("slow")) {
  run_random_traffic(150, 10'000);
}

TEST_CASE("so does a hybrid's, and every state slot comes back") {
  run_random_traffic(0, 100, true);
}

TEST_CASE("so does much of a hybrid's" * doctest::test_suite("slow")) {
  run_random_traffic(100, 5'000, true);
}

TEST_CASE("so does traffic with beams, processors and bans on n-grams") {
  CHECK(run_random_traffic(0, 40, false, true) + run_random_traffic(40, 40, true, true) > 0);
}

TEST_CASE("so does much traffic with beams" * doctest::test_suite("slow")) {
  CHECK(run_random_traffic(80, 600, false, true) > 0);
  CHECK(run_random_traffic(680, 600, true, true) > 0);
}

}  // namespace trtstack::testing
