// How often guesses have been right, lately.
#pragma once

namespace trtstack {

class HitRate {
 public:
  // A guess counts less with each later one: about `memory` of them matter.
  void record(bool hit, float memory) {
    const float kept = 1 - 1 / memory;
    hits_ = hits_ * kept + (hit ? 1.0F : 0.0F);
    guesses_ = guesses_ * kept + 1;
  }

  // `prior` weighs as much as a few guesses.
  float estimate(float prior) const {
    constexpr float kPriorWeight = 4;
    return (hits_ + kPriorWeight * prior) / (guesses_ + kPriorWeight);
  }

 private:
  float hits_ = 0;
  float guesses_ = 0;
};

}  // namespace trtstack
