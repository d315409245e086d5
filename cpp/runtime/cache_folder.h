#pragma once

#include <cstdlib>
#include <filesystem>

namespace trtstack {

// The user's cache, which trtstack_machine/cache.py finds by the same rule. It may not exist.
// Empty where it would lie in the home folder, and there is none.
inline std::filesystem::path cache_folder() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::filesystem::path(value != nullptr ? value : "");
  };
  std::filesystem::path folder = variable("TRTSTACK_CACHE");
  if (folder.empty()) {
    const std::filesystem::path caches = variable("XDG_CACHE_HOME");
    folder = (caches.empty() ? "~/.cache" : caches) / "trtstack";
  }
  if (*folder.begin() != "~") return folder;
  const std::filesystem::path home = variable("HOME");
  return home.empty() ? home : home / folder.lexically_relative("~");
}

}  // namespace trtstack
