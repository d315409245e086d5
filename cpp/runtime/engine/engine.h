// An engine directory, opened and checked. docs/internals/engine-format.md describes its files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "runtime/engine/plan.h"
#include "support/mapped_file.h"

namespace trtstack {

inline constexpr std::uint32_t kEngineFormatVersion = 2;  // the newest

// Which limits the user gave to the build. The others are defaults, which a device may lower. The
// values here are for an engine that does not say.
struct GivenLimits {
  bool max_seq_len = false;
  bool max_batch_size = true;
  bool max_num_tokens = true;
};

struct BuildLimits {
  std::int32_t max_positions = 0;  // the model's own; max_seq_len cannot be raised past it
  std::int32_t max_seq_len = 0;
  std::int32_t max_batch_size = 0;
  std::int32_t max_num_tokens = 0;
  std::int32_t tokens_per_block = 0;
  GivenLimits given;
};

struct RankFile {
  MappedFile mapping;
  std::span<const std::byte> constants;  // its data section
  std::string sha256;                    // as config.json gives it
  std::filesystem::path path;
};

struct Engine {
  BuildLimits limits;
  // For each rank:
  std::vector<Plan> plans;
  std::vector<RankFile> files;

  std::filesystem::path directory;
  std::string architecture;
  bool is_of_first_release = false;
  std::vector<std::string> unlisted_text_files;  // in the directory, but no part of the engine
};

// Checks all but the hashes of the rank files, which are verify_rank_files()'s.
// Throws std::runtime_error with the file's name, the fault and what to do.
Engine open_engine(const std::filesystem::path& directory);

}  // namespace trtstack
