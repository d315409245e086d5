// What `trtstack doctor` asks of a GPU back end, through trtstack_machine/compiled_backend.py. It
// needs no driver. An answer is null, or text that lasts until the thread's next call.
#include <utility>

#include "backends/cuda/card.h"

namespace trtstack::cuda {
namespace {

const char* answer(std::optional<std::string> text) {
  thread_local std::optional<std::string> latest;
  latest = std::move(text);
  return latest ? latest->c_str() : nullptr;
}

}  // namespace

extern "C" {

[[gnu::visibility("default")]] const char* trtstack_compiled_for() {
  return answer(compiled_for());
}

[[gnu::visibility("default")]] const char* trtstack_driver_mismatch(int driver_version) {
  return answer(driver_mismatch(driver_version));
}

[[gnu::visibility("default")]] const char* trtstack_card_mismatch(int sm) {
  return answer(card_mismatch(sm));
}
}

}  // namespace trtstack::cuda
