#include "support/hasher.h"

#include <dlfcn.h>

#include <array>
#include <stdexcept>

#include "support/message.h"

namespace trtstack {
namespace {

void* open_libcrypto() {
  for (const char* name : {"libcrypto.so.3", "libcrypto.so.4", "libcrypto.so.1.1"}) {
    if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return library;
  }
  throw std::runtime_error(
      "checking an engine's hashes needs OpenSSL's libcrypto, which was not found: install "
      "libssl3 or openssl-libs");
}

// As <openssl/evp.h> has declared them since release 1.1.
struct Libcrypto {
  template <class Function>
  Function* find(const char* name) const {
    void* address = dlsym(library, name);
    if (address == nullptr) throw std::runtime_error(message("libcrypto has no ", name));
    return reinterpret_cast<Function*>(address);
  }
  using Init = int(void*, const void*, void*);
  using Update = int(void*, const void*, std::size_t);
  using Final = int(void*, unsigned char*, unsigned int*);

  void* library = open_libcrypto();
  void* (*new_context)() = find<void*()>("EVP_MD_CTX_new");
  void (*free_context)(void*) = find<void(void*)>("EVP_MD_CTX_free");
  const void* (*sha256)() = find<const void*()>("EVP_sha256");
  Init* init = find<Init>("EVP_DigestInit_ex");
  Update* update = find<Update>("EVP_DigestUpdate");
  Final* finish = find<Final>("EVP_DigestFinal_ex");
};

const Libcrypto& libcrypto() {
  static const Libcrypto loaded;
  return loaded;
}

void require_hashed(bool succeeded) {
  if (!succeeded) throw std::runtime_error("libcrypto failed to compute a SHA-256");
}

}  // namespace

Hasher::Hasher() : context_(libcrypto().new_context(), libcrypto().free_context) {
  require_hashed(context_ && libcrypto().init(context_.get(), libcrypto().sha256(), nullptr) == 1);
}

void Hasher::add(std::span<const std::byte> bytes) {
  require_hashed(libcrypto().update(context_.get(), bytes.data(), bytes.size()) == 1);
}

std::string Hasher::finish() {
  std::array<unsigned char, 32> digest{};
  require_hashed(libcrypto().finish(context_.get(), digest.data(), nullptr) == 1);
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const unsigned byte : digest) text += {kDigits[byte / 16], kDigits[byte % 16]};
  return text;
}

}  // namespace trtstack
