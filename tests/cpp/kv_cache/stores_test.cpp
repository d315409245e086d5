// The host and disk stores. tests/cluster has the shared ones.
#include <doctest/doctest.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "kv_cache/tiers/stores/block_store.h"
#include "kv_cache/tiers/stores/private_folder.h"

namespace trtstack {
namespace {

constexpr std::size_t kValueBytes = 2 * kDiskPageBytes;

struct ScratchFolder {
  ScratchFolder() {
    std::string pattern = std::filesystem::temp_directory_path() / "trtstack-XXXXXX";
    REQUIRE(mkdtemp(pattern.data()) != nullptr);
    path = pattern;
  }
  ~ScratchFolder() { std::filesystem::remove_all(path); }

  std::size_t block_bytes() const {
    std::size_t total = 0;
    for (const auto& entry : std::filesystem::directory_iterator(path)) {
      if (entry.path().extension() == ".kv" && !entry.is_symlink()) total += entry.file_size();
    }
    return total;
  }

  std::filesystem::path path;
};

BlockKey numbered_key(int number) { return {static_cast<std::byte>(number)}; }

void put_numbered(BlockStore& store, int number) {
  store.put(numbered_key(number), std::vector(kValueBytes, static_cast<std::byte>(number)));
}

bool has_numbered(BlockStore& store, int number) {
  std::vector<std::byte> value(kValueBytes);
  return store.get(numbered_key(number), value) == kValueBytes &&
         value == std::vector(kValueBytes, static_cast<std::byte>(number));
}

TEST_CASE("a store keeps to its size, and forgets what was used longest ago") {
  const ScratchFolder folder;
  std::unique_ptr<BlockStore> store;
  SUBCASE("host") { store = open_host_store(4 * kValueBytes); }
  SUBCASE("disk") { store = open_disk_store(folder.path, {4 * kValueBytes}); }

  for (const int number : {1, 2, 2, 3, 4}) put_numbered(*store, number);
  CHECK(store->used_bytes() == 4 * kValueBytes);
  CHECK(store->touch(std::vector{numbered_key(1), numbered_key(9)}) == std::vector{true, false});
  put_numbered(*store, 5);
  CHECK(store->used_bytes() == 4 * kValueBytes);
  for (const int number : {1, 2, 3, 4, 5}) CHECK(has_numbered(*store, number) == (number != 2));

  std::vector<std::byte> too_small(10);
  CHECK(store->get(numbered_key(1), too_small) == kValueBytes);
  store->erase(numbered_key(1));
  CHECK(!has_numbered(*store, 1));
}

TEST_CASE("a folder is reopened after a kill, shrunk, and removed, and other files stay") {
  const ScratchFolder folder;
  std::ofstream(folder.path / "notes.txt") << "not a block";
  const auto link = folder.path / (std::string(64, 'a') + ".kv");
  std::filesystem::create_symlink("notes.txt", link);
  auto store = open_disk_store(folder.path, {8 * kValueBytes});
  for (int number = 1; number <= 8; ++number) put_numbered(*store, number);
  std::ofstream(folder.path / "trtstack-kv.incoming") << "half a block";

  store = open_disk_store(folder.path, {3 * kValueBytes, /*may_shrink=*/true});
  CHECK(folder.block_bytes() <= 3 * kValueBytes);
  CHECK(has_numbered(*store, 8));
  put_numbered(*store, 9);
  CHECK(has_numbered(*store, 9));
  CHECK(std::filesystem::exists(folder.path / "notes.txt"));
  CHECK(std::filesystem::is_symlink(link));

  std::filesystem::remove_all(folder.path);
  CHECK(!has_numbered(*store, 9));
  put_numbered(*store, 9);
  CHECK(store->used_bytes() == kValueBytes);
  CHECK(store->max_bytes() == 3 * kValueBytes);
}

TEST_CASE("a folder keeps its limit, and every process follows a change") {
  const ScratchFolder folder;
  const auto first = open_disk_store(folder.path, {8 * kValueBytes});
  for (int number = 1; number <= 8; ++number) put_numbered(*first, number);

  for (const DiskSize size : {DiskSize{}, DiskSize{2 * kValueBytes}}) {
    const auto second = open_disk_store(folder.path, size);
    put_numbered(*second, 9);
    CHECK(second->max_bytes() == 8 * kValueBytes);
    CHECK(folder.block_bytes() >= 7 * kValueBytes);
    CHECK(folder.block_bytes() <= 8 * kValueBytes);
  }
  for (const DiskSize size : {DiskSize{10 * kValueBytes}, DiskSize{4 * kValueBytes, true}}) {
    open_disk_store(folder.path, size);
    for (int number = 10; number < 30; ++number) put_numbered(*first, number);
    CHECK(folder.block_bytes() == size.bytes);
  }
}

TEST_CASE("a folder whose ledger has no limit loses nothing, and its blocks still count") {
  const ScratchFolder folder;
  const auto first = open_disk_store(folder.path, {8 * kValueBytes});
  for (int number = 1; number <= 6; ++number) put_numbered(*first, number);
  for (const std::string& ledger : {std::string("torn"), std::string(48, '\0')}) {
    std::ofstream(folder.path / "trtstack-kv.ledger") << ledger;
    const auto second = open_disk_store(folder.path, {2 * kValueBytes});
    CHECK(folder.block_bytes() == 6 * kValueBytes);
    put_numbered(*second, 7);
    CHECK(has_numbered(*first, 7));
    CHECK(folder.block_bytes() == 6 * kValueBytes);
  }
}

TEST_CASE("a folder that others can write from some moment on is not used from then") {
  const ScratchFolder folder;
  const auto store = open_disk_store(folder.path, {});
  put_numbered(*store, 1);
  std::filesystem::permissions(folder.path, std::filesystem::perms::all);
  CHECK_THROWS_AS(has_numbered(*store, 1), UntrustedPath);
  CHECK_THROWS_AS(store->touch(std::vector{numbered_key(1)}), UntrustedPath);
  CHECK_THROWS_AS(put_numbered(*store, 2), UntrustedPath);
}

TEST_CASE("a store stays with its folder when another is put in its place") {
  const ScratchFolder parent;
  const auto store = open_disk_store(parent.path / "kv", {2 * kValueBytes});
  put_numbered(*store, 1);
  std::filesystem::rename(parent.path / "kv", parent.path / "moved");
  std::filesystem::create_directory(parent.path / "kv");
  CHECK(has_numbered(*store, 1));
  for (const int number : {2, 3, 4}) put_numbered(*store, number);
  CHECK(std::filesystem::is_empty(parent.path / "kv"));
  CHECK(has_numbered(*open_disk_store(parent.path / "moved", {}), 4));
}

TEST_CASE("two writers share one folder and one limit") {
  const ScratchFolder folder;
  const auto fill = [&](int first) {
    const auto store = open_disk_store(folder.path, {20 * kValueBytes});
    for (int number = first; number < first + 60; ++number) put_numbered(*store, number);
  };
  std::jthread other(fill, 100);
  fill(0);
  other.join();
  CHECK(folder.block_bytes() >= 18 * kValueBytes);
  CHECK(folder.block_bytes() <= 20 * kValueBytes);
  CHECK(open_disk_store(folder.path, {20 * kValueBytes})->used_bytes() == folder.block_bytes());
}

TEST_CASE("a write that runs out of space leaves nothing behind") {
  const ScratchFolder folder;
  const auto store = open_disk_store(folder.path, {8 * kValueBytes});
  put_numbered(*store, 1);

  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{.rlim_cur = kValueBytes / 2, .rlim_max = usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  CHECK_THROWS_AS(put_numbered(*store, 2), std::system_error);
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  CHECK(has_numbered(*store, 1));
  CHECK(!has_numbered(*store, 2));
  CHECK(store->used_bytes() == kValueBytes);
  CHECK(!std::filesystem::exists(folder.path / "trtstack-kv.incoming"));
}

TEST_CASE("a C++ program that names a shared store is told what to do") {
  CHECK_THROWS_WITH_AS(open_shared_store("redis://127.0.0.1:1", {}),
                       doctest::Contains("needs trtstack's Python package"), std::invalid_argument);
}

}  // namespace
}  // namespace trtstack
