// As much of the Redis protocol (RESP2) as a store of blocks needs. Values are read straight into
// the caller's buffer, and every wait has a deadline.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "kv_cache/tiers/stores/descriptor.h"

namespace trtstack {

// The server's refusal of a command.
class RedisError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;

  // The server is loading, busy or has too many clients.
  bool is_passing() const;
  // It wants a password, or the user lacks a right.
  bool is_denial() const;
};

// Throws StoreUnavailable when the connection fails, times out or carries another protocol.
class RedisConnection {
 public:
  RedisConnection(const std::string& host, const std::string& port);

  const std::string& peer() const { return peer_; }
  // False if the server has closed it, or a reply was left unread.
  bool is_reusable() const;
  // What follows has kStoreTimeout in all.
  void restart_timeout();

  // Commands are sent together, when the next reply is read.
  void queue(std::initializer_list<std::string_view> command);
  void read_status();
  std::int64_t read_integer();
  // As BlockStore::get.
  std::optional<std::size_t> read_value(std::span<std::byte> buffer);

 private:
  void connect_to(const std::string& host, const std::string& port);
  void wait_for(short event) const;
  void send_queued();
  std::size_t receive_some(void* destination, std::size_t size);
  std::string read_line();
  std::string read_reply(char type);
  std::int64_t read_number(char type);
  [[noreturn]] void fail(std::string_view problem) const;
  [[noreturn]] void fail_with(int error) const;

  std::string peer_;
  Descriptor socket_;
  std::chrono::steady_clock::time_point deadline_;
  std::string unsent_;
  std::string unread_;
};

}  // namespace trtstack
