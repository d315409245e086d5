// Gives guided requests their grammars: from a cache, or compiled while the step loop goes on.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "executor/channels/inbox.h"
#include "executor/guided/grammar.h"
#include "executor/requests/request_table.h"
#include "support/work_queue.h"

namespace trtstack {

class GrammarCompiler {
 public:
  GrammarCompiler(GuidedDecodingConfig config, std::int32_t vocab_size, Inbox& inbox,
                  RequestTable& requests);

  // Queues the request once it has its grammar, or fails it.
  void add(RequestState& request);

 private:
  struct Entry {
    GuidedDecodingParams params;
    std::vector<RequestId> waiting;
    std::shared_ptr<const Grammar> grammar;
  };
  using Entries = std::list<Entry>;

  void compile(Entries::iterator entry);
  std::shared_ptr<const Llguidance> library();
  void finish(Entries::iterator entry, const std::shared_ptr<const Grammar>& grammar,
              const std::string& error);
  void serve_backlog();

  const std::int32_t vocab_size_;
  Inbox& inbox_;
  RequestTable& requests_;

  Entries compiling_;  // one for each busy worker, which reads its params and nothing else
  Entries cached_;     // latest used first
  std::deque<RequestId> backlog_;  // waiting for a worker; one that ends meanwhile costs nothing

  std::mutex library_mutex_;  // guards the next two
  GuidedDecodingConfig config_;
  std::shared_ptr<const Llguidance> library_;
  WorkQueue workers_;  // last, so that they stop first
};

}  // namespace trtstack
