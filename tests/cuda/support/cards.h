#pragma once

#include <functional>
#include <initializer_list>

namespace trtstack::cuda::test {

// Lets a test choose larger shapes on a real card.
bool is_emulated();

// Runs `body` on each of these emulated cards (80, 86, 89, 90, 100 or 120), or once on the real
// one. Outside it, the emulated card is sm_90 unless the environment names another.
void for_each_card(std::initializer_list<int> sms, const std::function<void()>& body);

}  // namespace trtstack::cuda::test
