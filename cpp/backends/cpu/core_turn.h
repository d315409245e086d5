// The engines of one process take turns with its cores, a step at a time.
#pragma once

namespace trtstack::cpu {

// Holds cores for a step's threads. It waits, asleep, behind those who came first, and until they
// fit beside the steps that are running. A step with more threads than there are cores runs alone.
class CoreTurn {
 public:
  explicit CoreTurn(int threads);
  ~CoreTurn();
  CoreTurn(const CoreTurn&) = delete;
  CoreTurn& operator=(const CoreTurn&) = delete;

  // Whether some step is waiting for its turn.
  static bool is_awaited();

 private:
  int cores_;
};

}  // namespace trtstack::cpu
