// Writes a sequence's progress as a Response.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "executor/channels/update.h"
#include "executor/requests/sequence.h"
#include "trtstack/response.h"

namespace trtstack {

// Takes from the sequence what will not be sent again. With a reason other than kNotFinished,
// the request's num_unfinished already leaves this sequence out.
Update next_update(Sequence& sequence, FinishReason reason, std::int32_t vocab_size);

struct RequestError {
  ErrorKind kind = ErrorKind::kRefused;
  std::string message;
};

Update error_update(RequestId id, std::optional<std::uint64_t> client_id, RequestError error);

}  // namespace trtstack
