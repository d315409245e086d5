// Mutates an input as JSON. Changing bytes at random would almost never get past the parser.
#include "json_mutator.h"

#include <algorithm>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

namespace {

using Json = nlohmann::json;

constexpr std::size_t kMaxParents = 256;

std::vector<std::vector<std::uint8_t>> parents;

struct Node {
  Json* value;
  std::string key;  // an item has its list's
};

void list_nodes(Json& value, const std::string& key, std::vector<Node>& nodes) {
  nodes.push_back({&value, key});
  if (!value.is_structured()) return;
  for (auto each = value.begin(); each != value.end(); ++each) {
    list_nodes(*each, value.is_object() ? each.key() : key, nodes);
  }
}

std::vector<Node> nodes_of(Json& document) {
  std::vector<Node> nodes;
  list_nodes(document, "", nodes);
  return nodes;
}

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  // Values and fields are borrowed from `donor`, which may be the document itself.
  void mutate(Json& document, Json& donor) {
    const std::vector<Node> nodes = nodes_of(document);
    const Node& node = choose(nodes);
    Json& value = *node.value;
    if (below(16) == 0) {
      const Json odd[] = {nullptr, -1, 0.5, 1e300, "", true, Json::array(), Json::object()};
      value = odd[below(std::size(odd))];
    } else if (value.is_number_unsigned() && below(4) != 0) {
      change_number(value, nodes);
    } else if (value.is_number_float()) {
      const double floats[] = {0, -1, 1e-45, 1e-20, 1e20, 3e38};
      value = floats[below(std::size(floats))];
    } else if (value.is_boolean()) {
      value = !value.get<bool>();
    } else if (value.is_array() && !value.empty() && below(4) != 0) {
      change_list(value);
    } else if (value.is_object() && !value.empty() && below(3) == 0) {
      value.erase(std::next(value.begin(), static_cast<int>(below(value.size()))));
    } else {
      borrow(node, nodes_of(donor));
    }
  }

  std::size_t below(std::size_t count) { return random_() % count; }

 private:
  // Numbers are favoured.
  const Node& choose(const std::vector<Node>& nodes) {
    const Node& first = nodes[below(nodes.size())];
    return first.value->is_number() ? first : nodes[below(nodes.size())];
  }

  // Sizes must agree in several places, so it often changes equal numbers together.
  void change_number(Json& value, const std::vector<Node>& nodes) {
    const auto old = value.get<std::uint64_t>();
    const std::uint64_t power = std::uint64_t{1} << below(64);
    const std::uint64_t choices[] = {0,       1,         below(70),  old + 1,        old - 1,
                                     old * 2, old / 2,   old + 256,  old - 256,      power - 1,
                                     power,   INT32_MAX, -old - 256, old - below(16)};
    const std::uint64_t number = choices[below(std::size(choices))];
    value = number;
    if (below(3) != 0) return;
    for (const Node& other : nodes) {
      if (other.value->is_number_unsigned() && *other.value == old) *other.value = number;
    }
  }

  void change_list(Json& list) {
    const std::size_t first = below(list.size());
    const std::size_t second = below(list.size());
    switch (below(3)) {
      case 0:
        return list.erase(first);
      case 1:
        return list[first].swap(list[second]);
      default:
        list.insert(list.begin() + static_cast<int>(second), Json(list[first]));
    }
  }

  // Takes the value of a node of the same name, or one of its fields, such as an optional one.
  void borrow(const Node& node, std::vector<Node> donors) {
    const auto is_kin = [&](const Node& other) {
      const Json& value = *node.value;
      return other.value->type() == value.type() &&
             (other.key == node.key ||
              (value.contains("layout") && other.value->contains("layout")) ||
              (node.key == "dtype" && other.key == "element"));
    };
    std::erase_if(donors, std::not_fn(is_kin));
    if (donors.empty()) return;
    const Json other = *donors[below(donors.size())].value;
    if (!other.is_object() || other.empty()) {
      *node.value = other;
      return;
    }
    const auto field = std::next(other.begin(), static_cast<int>(below(other.size())));
    (*node.value)[field.key()] = *field;
  }

  std::mt19937 random_;
};

Json parse(const std::uint8_t* data, std::size_t size) {
  Json json = Json::parse(data, data + size, nullptr, /*allow_exceptions=*/false);
  return json.is_discarded() ? Json() : json;
}

Json choose_parent(std::span<const std::uint8_t> offered, Mutator& mutator) {
  if (!parents.empty() && mutator.below(4) != 0) offered = parents[mutator.below(parents.size())];
  return parse(offered.data(), offered.size());
}

std::size_t write(const Json& json, std::uint8_t* data, std::size_t max_size) {
  const std::string text = json.dump();
  const std::size_t size = std::min(text.size(), max_size);
  std::copy_n(text.begin(), size, data);
  return size;
}

}  // namespace

// The first half stay, so that mutants of mutants do not crowd the seeds out.
void trtstack::keep_as_parent(std::span<const std::uint8_t> input) {
  static std::size_t count = 0;
  constexpr std::size_t kHalf = kMaxParents / 2;
  if (parents.size() < kMaxParents) {
    parents.emplace_back(input.begin(), input.end());
  } else {
    parents[kHalf + count++ % kHalf].assign(input.begin(), input.end());
  }
}

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t max_size, unsigned seed) {
  Mutator mutator(seed);
  Json document = choose_parent({data, size}, mutator);
  do {
    mutator.mutate(document, document);
  } while (mutator.below(4) == 0);
  return write(document, data, max_size);
}

extern "C" std::size_t LLVMFuzzerCustomCrossOver(const std::uint8_t* data, std::size_t size,
                                                 const std::uint8_t* other, std::size_t other_size,
                                                 std::uint8_t* output, std::size_t max_size,
                                                 unsigned seed) {
  Mutator mutator(seed);
  Json document = choose_parent({data, size}, mutator);
  Json donor = parse(other, other_size);
  mutator.mutate(document, donor);
  return write(document, output, max_size);
}
