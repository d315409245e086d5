// The names under which tiers hold blocks. A link of the chain stands for an engine, a scope and
// all tokens up to the end of a block; a key adds which part of that block is meant.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "support/hasher.h"
#include "trtstack/request.h"

namespace trtstack {

using BlockKey = Digest;

Digest engine_link(std::string_view identity);
Digest scope_link(const Digest& engine, std::string_view scope);
Digest block_link(const Digest& previous, std::span<const TokenId> tokens);
BlockKey shard_key(const Digest& block, std::int32_t group, std::int32_t rank);
// Without the secret, nobody can tell from this whether a guessed prompt was seen.
Digest keyed_name(const Digest& secret, const BlockKey& key);

}  // namespace trtstack
