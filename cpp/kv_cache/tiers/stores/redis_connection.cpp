#include "kv_cache/tiers/stores/redis_connection.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <memory>
#include <system_error>

#include "kv_cache/tiers/stores/block_store.h"
#include "support/message.h"

namespace trtstack {
namespace {

constexpr std::string_view kLineEnd = "\r\n";
constexpr std::size_t kMaxLineBytes = 4096;
constexpr std::string_view kNotRedis = "does not speak the Redis protocol";

}  // namespace

bool RedisError::is_passing() const {
  const std::string_view text = what();
  return text.starts_with("LOADING") || text.starts_with("BUSY") ||
         text.starts_with("ERR max number of clients");
}

bool RedisError::is_denial() const {
  const std::string_view text = what();
  return text.starts_with("NOAUTH") || text.starts_with("NOPERM") || text.starts_with("DENIED");
}

RedisConnection::RedisConnection(const std::string& host, const std::string& port)
    : peer_(host + ":" + port) {
  restart_timeout();
  connect_to(host, port);
  const int on = 1;
  setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

void RedisConnection::connect_to(const std::string& host, const std::string& port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int status = getaddrinfo(host.c_str(), port.c_str(), &hints, &first); status != 0) {
    fail(message("cannot be resolved: ", gai_strerror(status)));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  int error = 0;
  for (const addrinfo* address = first; address != nullptr; address = address->ai_next) {
    socket_ = Descriptor(socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    error =
        socket_ && connect(socket_.get(), address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
    if (error == EINPROGRESS) {
      wait_for(POLLOUT);
      socklen_t size = sizeof(error);
      getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    }
    if (error == 0) return;
  }
  fail_with(error);
}

bool RedisConnection::is_reusable() const {
  pollfd watched{.fd = socket_.get(), .events = POLLIN};
  return socket_ && unread_.empty() && poll(&watched, 1, 0) == 0;
}

void RedisConnection::restart_timeout() {
  deadline_ = std::chrono::steady_clock::now() + kStoreTimeout;
}

void RedisConnection::queue(std::initializer_list<std::string_view> command) {
  unsent_.append("*").append(std::to_string(command.size())).append(kLineEnd);
  for (const std::string_view word : command) {
    unsent_.append("$").append(std::to_string(word.size())).append(kLineEnd);
    unsent_.append(word).append(kLineEnd);
  }
}

void RedisConnection::read_status() { read_reply('+'); }

std::int64_t RedisConnection::read_integer() { return read_number(':'); }

std::optional<std::size_t> RedisConnection::read_value(std::span<std::byte> buffer) {
  const std::int64_t size = read_number('$');
  if (size < 0) return std::nullopt;
  if (size != std::ssize(buffer)) {
    socket_ = Descriptor();  // cheaper than reading what may be half a gigabyte
    return size;
  }
  std::size_t done = std::min(unread_.size(), buffer.size());
  std::memcpy(buffer.data(), unread_.data(), done);
  unread_.erase(0, done);
  while (done < buffer.size()) done += receive_some(&buffer[done], buffer.size() - done);
  if (!read_line().empty()) fail(kNotRedis);
  return size;
}

void RedisConnection::wait_for(short event) const {
  pollfd watched{.fd = socket_.get(), .events = event};
  while (true) {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(deadline_ - std::chrono::steady_clock::now());
    if (left.count() <= 0) fail(message("took more than ", kStoreTimeout.count(), " s to answer"));
    const int ready = poll(&watched, 1, static_cast<int>(left.count()));
    if (ready > 0) return;
    if (ready < 0 && errno != EINTR) fail_with(errno);
  }
}

void RedisConnection::send_queued() {
  for (std::string_view rest = unsent_; !rest.empty();) {
    const ssize_t count = send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (count >= 0) {
      rest.remove_prefix(count);
    } else if (errno == EAGAIN) {
      wait_for(POLLOUT);
    } else {
      fail_with(errno);
    }
  }
  unsent_.clear();
}

std::size_t RedisConnection::receive_some(void* destination, std::size_t size) {
  while (true) {
    const ssize_t count = recv(socket_.get(), destination, size, 0);
    if (count > 0) return count;
    if (count == 0) fail("closed the connection");
    if (errno != EAGAIN) fail_with(errno);
    wait_for(POLLIN);
  }
}

std::string RedisConnection::read_line() {
  std::size_t end = unread_.find(kLineEnd);
  for (; end == std::string::npos; end = unread_.find(kLineEnd)) {
    if (unread_.size() > kMaxLineBytes) fail(kNotRedis);
    std::array<char, kMaxLineBytes> piece;
    unread_.append(piece.data(), receive_some(piece.data(), piece.size()));
  }
  std::string line = unread_.substr(0, end);
  unread_.erase(0, end + kLineEnd.size());
  return line;
}

std::string RedisConnection::read_reply(char type) {
  send_queued();
  const std::string line = read_line();
  if (line.starts_with('-')) throw RedisError(line.substr(1));
  if (!line.starts_with(type)) fail(kNotRedis);
  return line.substr(1);
}

std::int64_t RedisConnection::read_number(char type) {
  const std::string text = read_reply(type);
  std::int64_t number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc()) {
    fail(kNotRedis);
  }
  return number;
}

void RedisConnection::fail(std::string_view problem) const {
  throw StoreUnavailable(message(peer_, " ", problem));
}

void RedisConnection::fail_with(int error) const {
  fail("cannot be reached: " + std::generic_category().message(error));
}

}  // namespace trtstack
