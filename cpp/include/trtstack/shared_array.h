// A read-only array that responses can have in common.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

namespace trtstack {

// Reads like a const vector, and converts to one. It keeps its values alive, and they never change.
template <typename T>
class SharedArray {
 public:
  using value_type = T;

  SharedArray() = default;
  SharedArray(std::vector<T> values) : own_(std::move(values)) {}
  // The values that `owner` has now. It may gain more, but must not move or change these.
  explicit SharedArray(const std::shared_ptr<std::vector<T>>& owner)
      : shared_(owner, owner->data()), size_(owner->size()) {}

  // Whether other responses may hold the same memory.
  bool is_shared() const { return shared_ != nullptr; }

  const T* data() const { return is_shared() ? shared_.get() : own_.data(); }
  std::size_t size() const { return is_shared() ? size_ : own_.size(); }
  bool empty() const { return size() == 0; }
  const T* begin() const { return data(); }
  const T* end() const { return data() + size(); }
  const T& operator[](std::size_t index) const { return data()[index]; }
  const T& front() const { return *begin(); }
  const T& back() const { return *(end() - 1); }

  operator std::vector<T>() const { return {begin(), end()}; }
  friend bool operator==(const SharedArray& a, const SharedArray& b) {
    return std::ranges::equal(a, b);
  }

 private:
  std::vector<T> own_;
  std::shared_ptr<const T> shared_;
  std::size_t size_ = 0;  // of shared_
};

}  // namespace trtstack
