// Streams the greedy continuation of some token ids from an engine, with no Python involved.
#include <charconv>
#include <cstdint>
#include <exception>
#include <iostream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "trtstack/executor.h"

namespace {

std::int32_t parse_integer(std::string_view text) {
  std::int32_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) {
    throw std::invalid_argument("'" + std::string(text) + "' is not a 32-bit integer");
  }
  return value;
}

void stream(trtstack::Executor& executor, const trtstack::Request& request) {
  const trtstack::RequestId id = executor.enqueue_request(request);
  for (bool done = false; !done;) {
    for (const trtstack::Response& response : executor.await_responses(id)) {
      if (response.error) throw std::runtime_error(*response.error);
      for (const trtstack::TokenId token : response.result.output_token_ids) {
        std::cout << token << ' ' << std::flush;
      }
      done = response.result.is_final;
    }
  }
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) {
    std::cerr << "usage: generate_example ENGINE_DIR MAX_TOKENS TOKEN_ID...\n";
    return 2;
  }
  trtstack::Request request;
  request.streaming = true;
  request.max_tokens = parse_integer(argv[2]);
  for (int i = 3; i < argc; ++i) request.input_token_ids.push_back(parse_integer(argv[i]));

  trtstack::Executor executor(argv[1]);
  stream(executor, request);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
