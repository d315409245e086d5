#include "kv_cache/tiers/block_key.h"

#include <array>

#include "kv_cache/tiers/frame.h"

namespace trtstack {
namespace {

// The tag keeps the kinds of link apart, so that no salt can stand for some tokens.
Digest extend(const Digest& previous, char tag, std::span<const std::byte> content) {
  return Hasher().add(previous).add(std::as_bytes(std::span(&tag, 1))).add(content).finish();
}

}  // namespace

// With the version in it, workers that write different frames never meet at one key.
Digest engine_link(std::string_view identity) {
  const Digest version = {static_cast<std::byte>(kFrameVersion)};
  return extend(version, 'E', std::as_bytes(std::span(identity)));
}

Digest scope_link(const Digest& engine, std::string_view scope) {
  return extend(engine, 'S', std::as_bytes(std::span(scope)));
}

Digest block_link(const Digest& previous, std::span<const TokenId> tokens) {
  return extend(previous, 'T', std::as_bytes(tokens));
}

BlockKey shard_key(const Digest& block, std::int32_t group, std::int32_t rank) {
  const std::array place = {group, rank};
  return extend(block, 'K', std::as_bytes(std::span(place)));
}

Digest keyed_name(const Digest& secret, const BlockKey& key) { return extend(secret, 'N', key); }

}  // namespace trtstack
