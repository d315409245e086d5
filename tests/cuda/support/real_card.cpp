#include "cuda/support/cards.h"

namespace trtstack::cuda::test {

bool is_emulated() { return false; }

void for_each_card(std::initializer_list<int> /*sms*/, const std::function<void()>& body) {
  body();
}

}  // namespace trtstack::cuda::test
