// A response on its way from the executor's thread to a caller's.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "trtstack/response.h"

namespace trtstack {

// Most responses are one more token of a stream. Such a one travels in these few bytes and becomes
// a Response on the caller's thread, which saves each step an allocation for every stream.
struct Update {
  RequestId request_id = 0;
  std::optional<std::uint64_t> client_id;
  std::int32_t sequence_index = 0;
  TokenId token = 0;
  std::int32_t decoding_iter = 0;
  std::int32_t num_cached_tokens = 0;
  std::unique_ptr<Response> whole;  // when set, it stands for all but request_id

  static Update of(Response response) {
    return {.request_id = response.request_id,
            .whole = std::make_unique<Response>(std::move(response))};
  }

  bool is_final() const { return whole != nullptr && whole->result.is_final; }

  Response to_response() && {
    if (whole != nullptr) return std::move(*whole);
    return {.request_id = request_id,
            .client_id = client_id,
            .result = {.sequence_index = sequence_index,
                       .output_token_ids = Tokens{token},
                       .decoding_iter = decoding_iter,
                       .num_cached_tokens = num_cached_tokens}};
  }
};

}  // namespace trtstack
