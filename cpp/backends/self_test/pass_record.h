// The cases that have passed with one back-end library on one kind of card, in the user's cache.
#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "runtime/ranks/device.h"

namespace trtstack::self_test {

// It is only a cache: one that cannot be read is empty, and one that cannot be written says so.
class PassRecord {
 public:
  PassRecord(const Processor& card, const std::filesystem::path& library);

  bool has(const std::string& name) const { return passed_.contains(name); }
  void add(const std::string& name);
  // After a failure no earlier pass counts, since the card may have changed.
  void clear();

 private:
  std::filesystem::path path_;
  std::set<std::string> passed_;
  bool is_writable_ = true;
};

}  // namespace trtstack::self_test
