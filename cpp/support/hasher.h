#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

namespace trtstack {

// SHA-256 by OpenSSL's libcrypto. It is loaded on demand, so that building needs no headers of it.
class Hasher {
 public:
  Hasher();  // throws std::runtime_error where there is no such library

  void add(std::span<const std::byte> bytes);
  std::string finish();  // in hexadecimal

 private:
  std::unique_ptr<void, void (*)(void*)> context_;
};

}  // namespace trtstack
