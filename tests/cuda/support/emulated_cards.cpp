#include <doctest/doctest.h>

#include "cuda/emulator/api.h"
#include "cuda/emulator/settings.h"
#include "cuda/support/cards.h"

namespace trtstack::cuda::test {

bool is_emulated() { return true; }

void for_each_card(std::initializer_list<int> sms, const std::function<void()>& body) {
  for (const int sm : sms) {
    INFO("on an emulated sm_", sm);
    emulator::Settings card = emulator::settings();
    card.sm = sm;
    const emulator::ScopedSettings scope(card);
    emulator::clear_fault();  // an earlier test's
    body();
  }
}

}  // namespace trtstack::cuda::test
