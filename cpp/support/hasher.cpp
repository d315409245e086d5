#include "support/hasher.h"

#include <dlfcn.h>

#include <algorithm>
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
  using Final = int(void*, void*, unsigned int*);
  using CipherInit = int(void*, const void*, void*, const void*, const void*);
  using CipherUpdate = int(void*, void*, int*, const void*, int);
  using CipherFinal = int(void*, void*, int*);
  using CipherControl = int(void*, int, int, void*);
  static constexpr int kGetTag = 0x10;  // EVP_CTRL_AEAD_GET_TAG

  void* library = open_libcrypto();
  void* (*new_context)() = find<void*()>("EVP_MD_CTX_new");
  void (*free_context)(void*) = find<void(void*)>("EVP_MD_CTX_free");
  const void* (*sha256)() = find<const void*()>("EVP_sha256");
  Init* init = find<Init>("EVP_DigestInit_ex");
  Update* update = find<Update>("EVP_DigestUpdate");
  Final* finish = find<Final>("EVP_DigestFinal_ex");

  void* (*new_cipher)() = find<void*()>("EVP_CIPHER_CTX_new");
  void (*free_cipher)(void*) = find<void(void*)>("EVP_CIPHER_CTX_free");
  const void* (*aes_128_gcm)() = find<const void*()>("EVP_aes_128_gcm");
  CipherInit* cipher_init = find<CipherInit>("EVP_EncryptInit_ex");
  CipherUpdate* cipher_update = find<CipherUpdate>("EVP_EncryptUpdate");
  CipherFinal* cipher_finish = find<CipherFinal>("EVP_EncryptFinal_ex");
  CipherControl* cipher_control = find<CipherControl>("EVP_CIPHER_CTX_ctrl");
};

const Libcrypto& libcrypto() {
  static const Libcrypto loaded;
  return loaded;
}

void require_hashed(bool succeeded) {
  if (!succeeded) throw std::runtime_error("libcrypto failed to compute a hash");
}

}  // namespace

Hasher::Hasher() : context_(libcrypto().new_context(), libcrypto().free_context) {
  require_hashed(context_ && libcrypto().init(context_.get(), libcrypto().sha256(), nullptr) == 1);
}

Hasher& Hasher::add(std::span<const std::byte> bytes) {
  require_hashed(libcrypto().update(context_.get(), bytes.data(), bytes.size()) == 1);
  return *this;
}

Digest Hasher::finish() {
  Digest digest{};
  require_hashed(libcrypto().finish(context_.get(), digest.data(), nullptr) == 1);
  return digest;
}

std::string to_hex(const Digest& digest) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const std::byte byte : digest) {
    const auto value = std::to_integer<std::size_t>(byte);
    text += {kDigits[value / 16], kDigits[value % 16]};
  }
  return text;
}

// GMAC is GCM with nothing to encrypt. Without an output, an update only authenticates.
Checksum checksum_of(std::span<const std::byte> bytes, const Digest& seed) {
  constexpr std::size_t kKeyBytes = 16;
  constexpr std::size_t kMostAtOnce = 1U << 30U;  // sizes are ints
  const Libcrypto& evp = libcrypto();
  const std::unique_ptr<void, void (*)(void*)> owner(evp.new_cipher(), evp.free_cipher);
  void* gcm = owner.get();
  require_hashed(gcm != nullptr && evp.cipher_init(gcm, evp.aes_128_gcm(), nullptr, seed.data(),
                                                   &seed[kKeyBytes]) == 1);
  int written = 0;
  while (!bytes.empty()) {
    const auto size = static_cast<int>(std::min(bytes.size(), kMostAtOnce));
    require_hashed(evp.cipher_update(gcm, nullptr, &written, bytes.data(), size) == 1);
    bytes = bytes.subspan(size);
  }
  Checksum tag{};
  require_hashed(evp.cipher_finish(gcm, tag.data(), &written) == 1 &&
                 evp.cipher_control(gcm, Libcrypto::kGetTag, sizeof(tag), tag.data()) == 1);
  return tag;
}

}  // namespace trtstack
