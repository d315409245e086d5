// The user's cache, which trtstack_machine/cache.py finds and trusts by the same rules.
#pragma once

#include <filesystem>
#include <string_view>

namespace trtstack {

// A folder in the cache, made private if it is new. Empty where there can be none, or where
// another user could write to it.
std::filesystem::path open_cache_folder(std::string_view part);

// Replaces a file there in one step, with one that only this user can read. A cache only saves
// time, so a failure is no more than the result.
bool write_cache_file(const std::filesystem::path& path, std::string_view content);

}  // namespace trtstack
