// Gives guided requests their grammars: from a cache, or compiled while the step loop goes on.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <exception>
#include <fstream>
#include <list>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "executor/channels/inbox.h"
#include "executor/guided/grammar.h"
#include "executor/requests/request_table.h"
#include "support/message.h"
#include "support/work_queue.h"

namespace trtstack {

class GrammarCompiler {
 public:
  GrammarCompiler(GuidedDecodingConfig config, std::int32_t vocab_size, Inbox& inbox,
                  RequestTable& requests)
      : vocab_size_(vocab_size),
        inbox_(inbox),
        requests_(requests),
        config_(std::move(config)),
        workers_(kMaxCompilerThreads, kLlguidanceStackBytes) {
    // Read now, since the engine may be replaced on disk.
    if (config_.tokenizer_str.empty() && !config_.library.empty()) {
      config_.tokenizer_str =
          message(std::ifstream(config_.tokenizer_file, std::ios::binary).rdbuf());
    }
  }

  // Queues the request once it has its grammar, or fails it.
  void add(RequestState& request) {
    const GuidedDecodingParams& params = *request.spec.guided_decoding_params;
    const auto is_same = [&](const Entry& entry) {
      return entry.params.guide_type == params.guide_type && entry.params.guide == params.guide;
    };
    if (const auto cached = std::ranges::find_if(cached_, is_same); cached != cached_.end()) {
      cached_.splice(cached_.begin(), cached_, cached);
      request.grammar = cached->grammar;
      requests_.queue(request);
    } else if (const auto same = std::ranges::find_if(compiling_, is_same);
               same != compiling_.end()) {
      same->waiting.push_back(request.id);
    } else if (compiling_.size() == kMaxCompilerThreads) {
      backlog_.push_back(request.id);
    } else {
      const auto entry = compiling_.insert(compiling_.end(), {params, {request.id}});
      try {
        workers_.post([this, entry] { compile(entry); });
      } catch (const std::system_error& error) {
        compiling_.erase(entry);
        requests_.fail(request, {ErrorKind::kFailed, error.what()}, KvFate::kKeep);
      }
    }
  }

 private:
  static constexpr std::size_t kMaxCachedGrammars = 64;
  static constexpr std::size_t kMaxCompilerThreads = 4;

  struct Entry {
    GuidedDecodingParams params;
    std::vector<RequestId> waiting;
    std::shared_ptr<const Grammar> grammar;
  };
  using Entries = std::list<Entry>;

  // On a worker.
  void compile(Entries::iterator entry) {
    std::shared_ptr<const Grammar> grammar;
    std::string error = "guided decoding is not available: ";
    try {
      const std::shared_ptr<const Llguidance> loaded = library();
      error = "the guide of guided_decoding_params does not compile: ";
      grammar = std::make_shared<const Grammar>(loaded, entry->params);
    } catch (const std::exception& cause) {
      error += cause.what();
    }
    inbox_.post(Task([this, entry, grammar, error] {
      finish(entry, grammar, error);
      serve_backlog();
    }));
  }

  std::shared_ptr<const Llguidance> library() {
    const std::lock_guard lock(library_mutex_);
    if (library_ != nullptr) return library_;
    if (config_.tokenizer_str.empty()) {
      throw std::runtime_error(message("cannot read ", config_.tokenizer_file));
    }
    library_ = load_llguidance(config_.library, config_.tokenizer_str, vocab_size_);
    return library_;
  }

  void finish(Entries::iterator entry, const std::shared_ptr<const Grammar>& grammar,
              const std::string& error) {
    for (const RequestId id : std::exchange(entry->waiting, {})) {
      RequestState* request = requests_.find(id);
      if (request == nullptr) continue;
      if (grammar == nullptr) {
        requests_.fail(*request, {ErrorKind::kRefused, error}, KvFate::kKeep);
      } else {
        request->grammar = grammar;
        requests_.queue(*request);
      }
    }
    if (grammar == nullptr) {
      compiling_.erase(entry);
      return;
    }
    entry->grammar = grammar;
    cached_.splice(cached_.begin(), compiling_, entry);
    if (cached_.size() > kMaxCachedGrammars) cached_.pop_back();
  }

  void serve_backlog() {
    for (; !backlog_.empty() && compiling_.size() < kMaxCompilerThreads; backlog_.pop_front()) {
      if (RequestState* request = requests_.find(backlog_.front())) add(*request);
    }
  }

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
