// The host and disk stores, and the Redis client where no real server would do. tests/cluster has
// the real server.
#include <doctest/doctest.h>
#include <netinet/in.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "kv_cache/tiers/stores/descriptor.h"
#include "kv_cache/tiers/stores/private_folder.h"
#include "kv_cache/tiers/stores/redis_connection.h"
#include "kv_cache/tiers/stores/redis_store.h"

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

TEST_CASE("Redis URLs") {
  const auto parts = [](const std::string& url) {
    const RedisAddress address = parse_redis_url(url);
    return address.user + "|" + address.password + "|" + address.host + "|" + address.port + "|" +
           address.database;
  };
  CHECK(parts("redis://cache") == "||cache|6379|0");
  CHECK(parts("valkey://me:p%40s/s:@[::1]:7000/3") == "me|p@s/s:|::1|7000|3");
  CHECK(parts("redis://:secret@[::1]/") == "|secret|::1|6379|0");

  for (const char* url :
       {"redis://:secret@", "redis://secret@h", "redis://:secret", "redis://u:secret",
        "redis://:secret%4@h", "redis://:secret@h:70000", "redis://:secret@h/x",
        "redis://h?password=secret", "redis://:secret:1"}) {
    std::string error;
    try {
      parse_redis_url(url);
    } catch (const std::invalid_argument& thrown) {
      error = thrown.what();
    }
    CAPTURE(url);
    CHECK(error.starts_with("store_url has"));
    CHECK(error.find("secret") == std::string::npos);
  }
}

TEST_CASE("a reply that is torn or is not Redis's makes the store unavailable") {
  const Descriptor listener(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof(address);
  REQUIRE(bind(listener.get(), reinterpret_cast<sockaddr*>(&address), size) == 0);
  REQUIRE(listen(listener.get(), 1) == 0);
  getsockname(listener.get(), reinterpret_cast<sockaddr*>(&address), &size);

  const auto read_from = [&](const std::string& reply) {
    RedisConnection redis("127.0.0.1", std::to_string(ntohs(address.sin_port)));
    const Descriptor server(accept(listener.get(), nullptr, nullptr));
    REQUIRE(write(server.get(), reply.data(), reply.size()) == std::ssize(reply));
    shutdown(server.get(), SHUT_WR);
    std::vector<std::byte> buffer(4);
    return redis.read_value(buffer);
  };
  CHECK(read_from("$4\r\nab\r\n\r\n") == 4);
  CHECK(read_from("$99999999999\r\n") == 99999999999);
  CHECK(!read_from("$-1\r\n"));
  CHECK_THROWS_AS(read_from("-OOM\r\n"), RedisError);
  for (const std::string& reply :
       std::vector<std::string>{"", "\r\n", "$4\r\nab", "$4\r\nabcdef\r\n", "$x\r\n",
                                "HTTP/1.1 400\r\n", std::string(9000, '$')}) {
    CHECK_THROWS_AS(read_from(reply), StoreUnavailable);
  }
}

}  // namespace
}  // namespace trtstack
