#pragma once

namespace trtstack::triton {

// Call before each response. Triton tells its HTTP threads of a response over a socket that holds
// about 270 notices, and drops those that do not fit: a stream then loses its last tokens, or never
// ends. Its API shows nothing of that, so this waits until those sockets have room.
void await_http_backlog();

}  // namespace trtstack::triton
