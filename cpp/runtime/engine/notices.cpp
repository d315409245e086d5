#include "runtime/engine/notices.h"

#include <cmath>

#include "support/message.h"

namespace trtstack {
namespace {

constexpr std::int32_t kPhi3TrainedLength = 4096;  // of every published one with LongRoPE
constexpr std::int32_t kPhi4Vocabulary = 100'352;  // it has the architecture, but no LongRoPE

double rope_magnitude(const Plan& plan) {
  for (const Operation& operation : plan.operations) {
    const auto* op = std::get_if<AttentionOp>(&operation.op);
    if (op != nullptr) return op->rope ? op->rope->magnitude : 1;
  }
  return 1;
}

// The first release used them unless --max-seq-len was within the trained length. It stored neither
// that length nor the kind of RoPE, so they are inferred.
bool always_has_long_factors(const Engine& engine) {
  if (!engine.is_of_first_release) return false;
  const Plan& plan = engine.plans.front();
  const double positions = engine.limits.max_positions;
  const bool is_phi3 = engine.architecture == "Phi3ForCausalLM";
  if (plan.tensorrt) {
    return is_phi3 && positions > kPhi3TrainedLength && plan.vocab_size != kPhi4Vocabulary;
  }
  const double magnitude = rope_magnitude(plan);
  if (magnitude <= 1) return false;
  const bool has_own_length = engine.limits.given.max_seq_len;
  if (is_phi3) return !has_own_length || positions > kPhi3TrainedLength;
  // LongRoPE's magnitude is sqrt(ln positions / ln trained), which YaRN's is not.
  const double trained = std::pow(positions, 1 / (magnitude * magnitude));
  return !has_own_length && trained > 16 &&
         std::abs(trained - std::round(trained)) < 1e-6 * trained;
}

}  // namespace

std::vector<std::string> engine_notices(const Engine& engine) {
  std::vector<std::string> notices;
  if (always_has_long_factors(engine)) {
    notices.push_back(message(engine.directory.string(),
                              " applies LongRoPE's long factors at every length, so its results "
                              "for short sequences are not the model's: rebuild it with `trtstack "
                              "build`"));
  }
  for (const std::string& name : engine.unlisted_text_files) {
    notices.push_back(message((engine.directory / name).string(),
                              " is no part of the engine, and is not read: `trtstack seal ",
                              engine.directory.string(), "` adds it"));
  }
  return notices;
}

}  // namespace trtstack
