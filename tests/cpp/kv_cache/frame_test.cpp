// Keys and frames. The expected values, and version-2.frame, came from Python's hashlib and
// `openssl mac`; tests/cluster checks a running worker's frames too.
#include "kv_cache/tiers/frame.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <string>
#include <vector>

namespace trtstack {
namespace {

using Bytes = std::vector<std::byte>;

BlockKey key_of_stored_frame() {
  return shard_key(block_link(scope_link(engine_link("engine"), "salt:"), Tokens{1, 2, 3, 4}), 1,
                   2);
}

Bytes stored_frame(const std::string& name = "version-2.frame") {
  std::ifstream file(FRAMES_FOLDER "/" + name, std::ios::binary);
  Bytes frame;
  for (char byte = 0; file.get(byte);) frame.push_back(static_cast<std::byte>(byte));
  REQUIRE(!frame.empty());
  return frame;
}

TEST_CASE("a frame of version 1 is not taken for one of this version") {
  const Bytes old = stored_frame("version-1.frame");
  BlockKey key{};
  std::copy_n(old.begin() + 16, key.size(), key.begin());
  CHECK(key != key_of_stored_frame());
  CHECK(!parse_frame(old, key));
}

TEST_CASE("a stored frame is still read, and still written") {
  const BlockKey key = key_of_stored_frame();
  CHECK(to_hex(key) == "ca5513681e6d9da8e10a93a547b6579a7f4ba774b36a6f34045accce04bf951b");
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
