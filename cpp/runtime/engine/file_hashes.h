// Holds an engine's rank files to their hashes: when it opens, and for as long as they are read.
// docs/internals/engine-format.md#identity gives the rules.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/engine/engine.h"

namespace trtstack {

// Reads only the files that the cache, shared with trtstack_machine/file_hashes.py, has no record
// of. Throws std::runtime_error with the file's name and what to do.
void verify_rank_files(const Engine& engine);

// Notices a write to verified files, at the cost of one fstat for each. Once one no longer has its
// hash, every call throws std::runtime_error with its name.
class FileWatch {
 public:
  explicit FileWatch(const Engine& engine);

  void check_before_reading() { check(/*was_read=*/false); }
  // Also throws, once, if a file has its hash again but may not have had it while it was read.
  void check_after_reading() { check(/*was_read=*/true); }

 private:
  void check(bool was_read);

  const Engine& engine_;
  std::vector<FileVersion> sound_;  // for each rank
  std::optional<std::string> failure_;
};

}  // namespace trtstack
