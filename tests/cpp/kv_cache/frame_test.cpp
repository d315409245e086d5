// Keys and frames. The expected values, and version-1.frame, came from Python's hashlib and
// Google's crc32c; tests/cluster checks a running worker's frames against the same two.
#include "kv_cache/tiers/frame.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <random>
#include <string>
#include <vector>

#include "kv_cache/tiers/crc32c.h"

namespace trtstack {
namespace {

using Bytes = std::vector<std::byte>;

BlockKey key_of_stored_frame() {
  return shard_key(block_link(scope_link(engine_link("engine"), "salt:"), Tokens{1, 2, 3, 4}), 1,
                   2);
}

Bytes stored_frame() {
  std::ifstream file(VERSION_1_FRAME, std::ios::binary);
  Bytes frame;
  for (char byte = 0; file.get(byte);) frame.push_back(static_cast<std::byte>(byte));
  REQUIRE(!frame.empty());
  return frame;
}

TEST_CASE("the hash and the checksum are right at every length up to three chunks") {
  Bytes data(200);
  for (std::size_t i = 0; i < data.size(); ++i) data[i] = static_cast<std::byte>(i * 7);
  Bytes digests;
  std::uint64_t checksums = 0;
  for (std::size_t size = 0; size <= data.size(); ++size) {
    std::ranges::copy(sha256(std::span(data).first(size)), std::back_inserter(digests));
    checksums += crc32c(std::span(data).first(size).subspan(size % 3));
  }
  CHECK(to_hex(sha256(digests)) ==
        "c43614ca86d050b81500ab839e2b7e83381ef396e722c27d3e537ab57268e893");
  CHECK(checksums == 0x62c688c2b1);
}

TEST_CASE("a stored frame of version 1 is still read, and still written") {
  const BlockKey key = key_of_stored_frame();
  CHECK(to_hex(key) == "31c9d88ed945f7b72904bb301c12957f1e91da954f9c1435d7ef817ae225d09b");
  const Bytes stored = stored_frame();
  const auto payload = parse_frame(stored, key);
  REQUIRE(payload);
  CHECK(std::string(reinterpret_cast<const char*>(payload->data()), payload->size()) ==
        "a tiny load");

  Bytes written(frame_bytes(payload->size()));
  std::ranges::copy(*payload, payload_of(written).begin());
  seal_frame(written, key);
  CHECK((written == stored));
}

TEST_CASE("a frame that is cut, extended, changed or meant for another key is refused") {
  const BlockKey key = key_of_stored_frame();
  const Bytes stored = stored_frame();
  CHECK(!parse_frame(stored, BlockKey{}));
  for (std::size_t size = 0; size < 2 * stored.size(); ++size) {
    Bytes resized(size);
    std::copy_n(stored.begin(), std::min(size, stored.size()), resized.begin());
    CHECK(parse_frame(resized, key).has_value() == (size == stored.size()));
  }
  for (std::size_t bit = 0; bit < 8 * stored.size(); ++bit) {
    Bytes flipped = stored;
    flipped[bit / 8] ^= std::byte{1} << (bit % 8);
    CHECK(!parse_frame(flipped, key));
  }
  std::mt19937 random(1);
  for (int round = 0; round < 5000; ++round) {
    Bytes mangled = stored;
    for (auto edits = 1 + random() % 8; edits > 0; --edits) {
      mangled[random() % mangled.size()] = static_cast<std::byte>(random());
    }
    REQUIRE(parse_frame(mangled, key).has_value() == (mangled == stored));
  }
}

}  // namespace
}  // namespace trtstack
