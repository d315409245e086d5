#include "executor/speculation/context_index.h"
#include "executor/speculation/drafter.h"

namespace trtstack {
namespace {

// Drafting ahead saves the host's part of a step, and a miss costs the next step's drafts.
constexpr float kLeastChanceAhead = 0.9F;

struct Lookup final : DraftState {
  explicit Lookup(TokenSpan tokens) : index(tokens) {}

  ContextIndex index;
  std::int32_t drafted_distance = 0;  // how far back the match of its latest drafts lay
};

class LookupDrafter final : public Drafter {
 public:
  void forecast(Sequence& sequence, std::span<float> chances) override {
    if (sequence.draft_state == nullptr) {
      sequence.draft_state = std::make_unique<Lookup>(sequence.tokens);
    }
    ContextIndex& index = static_cast<Lookup&>(*sequence.draft_state).index;
    rates_.catch_up(index, sequence.tokens);
    if (index.matched() == 0) return;

    float so_far = 1;
    std::int32_t matched = index.matched();
    for (float& chance : chances) chance = so_far *= rates_.estimate(matched++);
  }

  // Where the match is all but sure to foretell every token in flight.
  bool can_draft_ahead(const Sequence& sequence) const override {
    const auto* lookup = static_cast<const Lookup*>(sequence.draft_state.get());
    if (lookup == nullptr) return false;
    const ContextIndex& index = lookup->index;
    if (index.matched() == 0 || index.length() < sequence.length() ||
        (sequence.drafts_in_flight > 0 &&
         lookup->drafted_distance != index.length() - index.source())) {
      return false;
    }
    float chance = 1;
    for (std::int32_t i = 0; i < num_in_flight(sequence); ++i) {
      chance *= rates_.estimate(index.matched() + i);
    }
    return chance >= kLeastChanceAhead;
  }

  void draft(std::span<Draft> drafts) override {
    for (Draft& one : drafts) {
      const Sequence& sequence = *one.sequence;
      auto& lookup = static_cast<Lookup&>(*sequence.draft_state);
      lookup.drafted_distance = sequence.length() - lookup.index.source();
      for (std::int32_t i = 0; i < one.wanted; ++i) {
        one.tokens.push_back(lookup.index.foretold(sequence.tokens, num_in_flight(sequence) + i));
      }
    }
  }

 private:
  static std::int32_t num_in_flight(const Sequence& sequence) {
    return sequence.draws_in_flight + sequence.drafts_in_flight;
  }

  MatchRates rates_;
};

}  // namespace

std::unique_ptr<Drafter> make_lookup_drafter() { return std::make_unique<LookupDrafter>(); }

}  // namespace trtstack
