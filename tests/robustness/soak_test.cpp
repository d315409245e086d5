// A short soak of the real executor and CPU back end, for the sanitizers to watch.
#include <dlfcn.h>
#include <doctest/doctest.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <thread>

#include "trtstack/executor.h"

namespace trtstack {
namespace {

namespace fs = std::filesystem;
using Answers = std::vector<Tokens>;  // for each sequence

constexpr std::int32_t kBatchSize = 4;
constexpr int kCallers = 4;
constexpr int kRequestsAtOnce = 10;  // of each caller
constexpr int kRounds = 2;
constexpr int kDistinctRequests = 18;
constexpr std::int32_t kMaxLength = 96;
constexpr TokenId kEndId = 256;

const fs::path kOneRank = fs::path(STORED_ENGINES) / "experts-int4";
const fs::path kTwoRanks = fs::path(STORED_ENGINES) / "windows-int8-tp2";
const fs::path kVersion2 = fs::path(STORED_ENGINES).replace_filename("version-2");

struct Case {
  Request request;
  Answers solo;
};

// The package's library links to Python's symbols, though its C API calls none of them.
std::optional<GuidedDecodingConfig> find_llguidance() {
  if (fs::exists(LLGUIDANCE) && dlopen(LIBPYTHON, RTLD_NOW | RTLD_GLOBAL) != nullptr) {
    return GuidedDecodingConfig{.library = LLGUIDANCE,
                                .tokenizer_file = kOneRank / "tokenizer.json"};
  }
  MESSAGE("no grammars: they need " LLGUIDANCE " and " LIBPYTHON);
  return std::nullopt;
}

Request make_request(int index, bool may_guide) {
  std::minstd_rand random(index + 1);
  Request request{.max_tokens = 4 + index * 7 % 24, .end_ids = {kEndId}};
  request.output_config.exclude_input_from_output = true;
  // Three families of prompts share beginnings, and repeat themselves so that drafts are found.
  for (int i = 0; i < 3 + index * 11 % 50; ++i)
    request.input_token_ids.push_back(index % 3 + i % 7);
  request.input_token_ids.push_back(static_cast<TokenId>(random() % kEndId));
  if (index % 2 == 1) request.sampling_config = {.top_k = 8, .seed = index};
  if (index % 6 == 1) request.sampling_config.num_return_sequences = 2;
  if (index % 4 == 0 && may_guide) {
    request.guided_decoding_params = {GuideType::kRegex,
                                      "(ab|c){" + std::to_string(index + 2) + "}"};
  }
  return request;
}

// Checks that each sequence ends once, and then the request. Returns whether none was cancelled.
bool await_answers(Executor& executor, RequestId id, const Request& request, Answers& answers) {
  answers.assign(request.sampling_config.num_return_sequences.value_or(1), {});
  std::vector<bool> has_ended(answers.size());
  bool is_whole = true;
  for (bool is_final = false; !is_final;) {
    for (const Response& response : executor.await_responses(id)) {
      CHECK(response.error.value_or("") == "");
      if (response.error) return false;
      const Result& result = response.result;
      CHECK(!(is_final || has_ended.at(result.sequence_index)));
      Tokens& tokens = answers.at(result.sequence_index);
      tokens.insert(tokens.end(), result.output_token_ids.begin(), result.output_token_ids.end());
      has_ended.at(result.sequence_index) = result.is_sequence_final;
      is_whole &= result.finish_reason != FinishReason::kCancelled;
      is_final = result.is_final;
    }
  }
  CHECK(std::count(has_ended.begin(), has_ended.end(), false) == 0);
  return is_whole;
}

std::vector<Case> run_alone(const fs::path& engine, ExecutorConfig config) {
  config.kv_cache_config = {.enable_block_reuse = false, .max_tokens = 4 * kMaxLength};
  config.num_threads = 1;
  Executor executor(engine, config);
  std::vector<Case> cases(kDistinctRequests);
  for (int i = 0; i < kDistinctRequests; ++i) {
    auto& [request, solo] = cases[i];
    request = make_request(i, config.guided_decoding_config.has_value());
    REQUIRE(await_answers(executor, executor.enqueue_request(request), request, solo));
  }
  return cases;
}

void call(Executor& executor, const std::vector<Case>& cases, unsigned seed) {
  std::minstd_rand random(seed);
  std::vector<std::pair<RequestId, const Case*>> sent;
  for (int i = 0; i < kRequestsAtOnce; ++i) {
    const Case& chosen = cases[random() % cases.size()];
    Request request = chosen.request;
    request.streaming = random() % 2 == 0;
    request.priority = static_cast<float>(random() % 3) / 2;
    if (random() % 2 == 0) request.kv_transfer = KvTransfer::kReceive;  // fetch, however cheap
    sent.emplace_back(executor.enqueue_request(request), &chosen);
  }
  for (const auto& [id, chosen] : sent) {
    const bool cancels = random() % 4 == 0;
    if (cancels) executor.cancel_request(id);
    Answers answers;
    const bool is_whole = await_answers(executor, id, chosen->request, answers);
    CHECK((is_whole || cancels));
    for (std::size_t i = 0; i < answers.size(); ++i) {
      Tokens expected = chosen->solo[i];
      if (!is_whole) expected.resize(std::min(expected.size(), answers[i].size()));
      CHECK(answers[i] == expected);
    }
  }
}

void soak(const fs::path& engine, const std::optional<fs::path>& draft_engine) {
  ExecutorConfig config{.guided_decoding_config = find_llguidance(),
                        .max_batch_size = kBatchSize,
                        .max_num_tokens = 32,
                        .max_seq_len = kMaxLength};
  const std::vector<Case> cases = run_alone(engine, config);

  const fs::path disk = fs::temp_directory_path() / ("trtstack-soak-" + std::to_string(getpid()));
  config.scheduler_config.capacity_scheduler_policy = CapacitySchedulerPolicy::kMaxUtilization;
  config.kv_cache_config = {.max_tokens = kMaxLength + 32,
                            .host_cache_size = 40'000,
                            .disk_cache_path = disk,
                            .disk_cache_size = 200'000};
  config.speculative_config = {.draft_engine = draft_engine, .max_draft_len = 2, .adaptive = false};
  config.num_threads = 2;
  {
    Executor executor(engine, config);
    for (unsigned round = 0; round < kRounds; ++round) {
      std::vector<std::jthread> callers;
      for (unsigned i = 1; i <= kCallers; ++i) {
        callers.emplace_back([&, seed = round * kCallers + i] { call(executor, cases, seed); });
      }
    }
    executor.shutdown();
    CHECK(executor.get_num_responses_ready() == 0);
    const IterationStats last = executor.get_latest_iteration_stats().back();
    CHECK(last.kv_cache_stats.used_num_blocks == 0);
    CHECK(last.kv_cache_stats.used_num_state_slots == 0);
    CHECK(last.kv_cache_stats.reused_blocks > 0);
    CHECK(last.spec_decoding_stats.num_draft_tokens > 0);
    CHECK(last.kv_tier_stats.size() == 2);
    for (const KvTierStats& tier : last.kv_tier_stats)
      CHECK(tier.damaged_blocks + tier.errors == 0);
    CHECK(last.kv_tier_stats.at(0).written_blocks > 0);
  }
  fs::remove_all(disk);
}

TEST_CASE("an overloaded executor that looks drafts up gives each request its solo answer") {
  soak(kOneRank, std::nullopt);
}

TEST_CASE("so do two ranks with sliding windows and a draft engine") { soak(kTwoRanks, kOneRank); }

TEST_CASE("so does a hybrid on two ranks, with a hybrid to draft for it") {
  soak(kVersion2 / "delta-net-tp2", kVersion2 / "mamba2");
}

TEST_CASE("a damaged engine is refused with its file's name and what to do") {
  const fs::path copy = fs::temp_directory_path() / ("trtstack-cut-" + std::to_string(getpid()));
  fs::copy(kTwoRanks, copy);
  fs::resize_file(copy / "rank1.engine", 5000);
  CHECK_THROWS_WITH_AS(Executor{copy}, doctest::Contains("rank1.engine: it has 5000 bytes"),
                       std::runtime_error);
  CHECK_THROWS_WITH(Executor{copy}, doctest::Contains("trtstack build"));
  fs::remove_all(copy);
}

}  // namespace
}  // namespace trtstack
