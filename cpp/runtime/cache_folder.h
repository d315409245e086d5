#pragma once

#include <cstdlib>
#include <filesystem>

namespace trtstack {

// The user's cache, which trtstack_machine/cache.py finds by the same rule. It may not exist.
inline std::filesystem::path cache_folder() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::filesystem::path(value != nullptr ? value : "");
  };
  if (auto chosen = variable("TRTSTACK_CACHE"); !chosen.empty()) return chosen;
  const std::filesystem::path caches = variable("XDG_CACHE_HOME");
  return (caches.empty() ? variable("HOME") / ".cache" : caches) / "trtstack";
}

}  // namespace trtstack
