// Apart from the rest of Executor, so that a program with a runner of its own links no back end.
#include <algorithm>
#include <stdexcept>

#include "executor/requests/admission.h"
#include "runtime/runner.h"
#include "support/message.h"
#include "trtstack/executor.h"
#include "trtstack/pooler.h"

namespace trtstack {
namespace {

constexpr std::int64_t kDraftKvTokens = 32'768;
constexpr float kDraftMemoryFraction = 0.2F;

// The draft engine keeps its own max_seq_len and has no tiers. Its pool is small, since drafts pay
// only while few sequences run.
std::unique_ptr<Runner> open_draft_runner(const ExecutorConfig& config) {
  validate_config(config);
  if (!config.speculative_config || !config.speculative_config->draft_engine) return nullptr;
  const ExecutorConfig own{
      .kv_cache_config = {.max_tokens =
                              std::min(config.kv_cache_config.max_tokens.value_or(kDraftKvTokens),
                                       kDraftKvTokens),
                          .free_gpu_memory_fraction = kDraftMemoryFraction},
      .max_batch_size = config.max_batch_size,
      .max_num_tokens = config.max_num_tokens,
      .num_threads = config.num_threads};
  try {
    return open_runner(*config.speculative_config->draft_engine, own);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(message("speculative_config.draft_engine: ", error.what()));
  }
}

}  // namespace

// Braces fix the order: the target's pool takes the memory that the draft engine has left.
Executor::Executor(const std::filesystem::path& engine_dir, const ExecutorConfig& config)
    : Executor{open_draft_runner(config), open_runner(engine_dir, config), config} {}

Pooler::Pooler(const std::filesystem::path& engine_dir, const ExecutorConfig& config)
    : Pooler(open_runner(engine_dir, config)) {}

}  // namespace trtstack
