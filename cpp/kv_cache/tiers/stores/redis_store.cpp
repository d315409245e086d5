#include "kv_cache/tiers/stores/redis_store.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <mutex>
#include <string_view>
#include <utility>

#include "kv_cache/tiers/stores/redis_connection.h"
#include "support/message.h"

namespace trtstack {
namespace {

[[noreturn]] void refuse_url(const char* problem) {
  throw std::invalid_argument(message(
      "store_url has ", problem, "; its form is redis://[[user]:password@]host[:port][/database]"));
}

template <typename Number>
bool parse_whole(std::string_view text, Number& number, int base = 10) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, base);
  return error == std::errc() && end == text.end();
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (std::size_t i = 0; i < text.size(); ++i) {
    auto byte = static_cast<std::uint8_t>(text[i]);
    if (byte == '%') {
      if (i + 2 >= text.size() || !parse_whole(text.substr(i + 1, 2), byte, 16)) {
        refuse_url("a % that two hexadecimal digits do not follow");
      }
      i += 2;
    }
    decoded += static_cast<char>(byte);
  }
  return decoded;
}

class LoginRefused : public StoreUnavailable {
 public:
  using StoreUnavailable::StoreUnavailable;
};

class RedisStore final : public BlockStore {
 public:
  RedisStore(RedisAddress address, std::chrono::seconds ttl)
      : address_(std::move(address)), ttl_(std::to_string(ttl.count())) {
    try {
      idle_.push_back(log_in());
    } catch (const LoginRefused& error) {
      throw std::invalid_argument(error.what());
    } catch (const StoreUnavailable&) {  // NOLINT(bugprone-empty-catch): it may come up later
    }
  }

  std::vector<bool> touch(std::span<const BlockKey> keys) override {
    std::vector<bool> found(keys.size());
    converse([&](RedisConnection& redis) {
      for (const BlockKey& key : keys) redis.queue({"EXPIRE", store_name(key), ttl_});
      for (std::size_t i = 0; i < keys.size(); ++i) found[i] = redis.read_integer() == 1;
    });
    return found;
  }

  std::optional<std::size_t> get(const BlockKey& key, std::span<std::byte> buffer) override {
    std::optional<std::size_t> size;
    converse([&](RedisConnection& redis) {
      redis.queue({"GET", store_name(key)});
      size = redis.read_value(buffer);
    });
    return size;
  }

  void put(const BlockKey& key, std::span<const std::byte> value) override {
    converse([&](RedisConnection& redis) {
      redis.queue({"SETEX",
                   store_name(key),
                   ttl_,
                   {reinterpret_cast<const char*>(value.data()), value.size()}});
      redis.read_status();
    });
  }

  void erase(const BlockKey& key) override {
    converse([&](RedisConnection& redis) {
      redis.queue({"DEL", store_name(key)});
      redis.read_integer();
    });
  }

 private:
  using Connection = std::unique_ptr<RedisConnection>;

  Connection log_in() const {
    auto redis = std::make_unique<RedisConnection>(address_.host, address_.port);
    const auto refused = [&](std::string_view what) {
      return LoginRefused(message("the store at ", redis->peer(), " ", what));
    };
    try {
      if (!address_.user.empty()) {
        redis->queue({"AUTH", address_.user, address_.password});
        redis->read_status();
      } else if (!address_.password.empty()) {
        redis->queue({"AUTH", address_.password});
        redis->read_status();
      }
    } catch (const RedisError& error) {  // whose text may quote the password
      if (error.is_passing()) throw StoreUnavailable(redis->peer() + " is busy");
      throw refused("refuses the user or password in store_url");
    }
    try {
      if (address_.database != "0") {  // the right to read and write does not cover SELECT
        redis->queue({"SELECT", address_.database});
        redis->read_status();
      }
    } catch (const RedisError& error) {
      if (error.is_passing()) throw StoreUnavailable(redis->peer() + " is busy");
      throw refused(message("refuses store_url: ", error.what()));
    }
    try {  // what a fetch needs, on a key that no block has
      redis->queue({"GET", store_name({})});
      redis->read_value({});
      redis->queue({"EXPIRE", store_name({}), ttl_});
      redis->read_integer();
    } catch (const RedisError& error) {  // other errors fail the calls that meet them
      if (error.is_passing()) throw StoreUnavailable(redis->peer() + " is busy");
      if (error.is_denial()) throw refused(message("refuses store_url: ", error.what()));
    }
    return redis;
  }

  Connection take_idle() {
    const std::lock_guard lock(mutex_);
    while (!idle_.empty()) {
      Connection redis = std::move(idle_.back());
      idle_.pop_back();
      if (redis->is_reusable()) return redis;
    }
    return nullptr;
  }

  // After an exception the connection is dropped, since replies may be left in it.
  template <typename Exchange>
  void converse(Exchange exchange) {
    Connection redis = take_idle();
    if (redis == nullptr) redis = log_in();
    redis->restart_timeout();
    exchange(*redis);
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(redis));
  }

  const RedisAddress address_;
  const std::string ttl_;
  std::mutex mutex_;
  std::vector<Connection> idle_;  // at most one for each thread that calls
};

}  // namespace

RedisAddress parse_redis_url(const std::string& url) {
  constexpr auto kNowhere = std::string_view::npos;
  RedisAddress address;
  std::string_view rest = std::string_view(url).substr(url.find("://") + 3);
  if (const std::size_t at = rest.rfind('@'); at != kNowhere) {
    const std::size_t colon = rest.find(':');
    if (colon > at) refuse_url("no colon before its password");
    address.user = percent_decoded(rest.substr(0, colon));
    address.password = percent_decoded(rest.substr(colon + 1, at - colon - 1));
    rest.remove_prefix(at + 1);
  }
  if (rest.find_first_of("?#") != kNowhere) refuse_url("options, and none is supported");

  std::uint16_t number = 0;
  if (const std::size_t slash = rest.find('/'); slash != kNowhere) {
    if (slash + 1 < rest.size() && !parse_whole(rest.substr(slash + 1), number)) {
      refuse_url("a database that is not a number");
    }
    address.database = std::to_string(number);
    rest = rest.substr(0, slash);
  }
  if (const std::size_t colon = rest.rfind(':'); colon != kNowhere && !rest.ends_with(']')) {
    if (!parse_whole(rest.substr(colon + 1), number) || number == 0) {
      refuse_url("a port that is not from 1 to 65535");
    }
    address.port = std::to_string(number);
    rest = rest.substr(0, colon);
  }
  const bool is_ipv6 = rest.starts_with('[') && rest.ends_with(']');
  address.host = is_ipv6 ? rest.substr(1, rest.size() - 2) : rest;
  if (address.host.empty() || address.host.find_first_of(is_ipv6 ? " " : " :[]") != kNowhere) {
    refuse_url("no valid host");
  }
  return address;
}

std::unique_ptr<BlockStore> open_redis_store(const std::string& url, StoreTtl ttl) {
  return std::make_unique<RedisStore>(parse_redis_url(url), ttl.value_or(kDefaultStoreTtl));
}

}  // namespace trtstack
