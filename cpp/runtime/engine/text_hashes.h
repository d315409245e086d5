// The hashes of an engine's text files and of its config.json, however an editor or git saved them.
// trtstack_machine/text_hashes.py writes them.
#pragma once

#include <string>

#include "support/mapped_file.h"

namespace trtstack {

bool text_has_sha256(const MappedFile& file, const std::string& digest);

// `digest` is the one that the file holds.
bool config_has_sha256(const MappedFile& file, const std::string& digest);

}  // namespace trtstack
