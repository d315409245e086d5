#include "runtime/engine/plan_reader.h"

#include <algorithm>
#include <map>

#include "runtime/engine/json_fields.h"
#include "runtime/engine/plan_check.h"

namespace trtstack {
namespace {

// What the names and the constants in a plan refer to.
struct Referents {
  std::size_t data_size = 0;
  std::map<std::string, Value> values;
  std::map<std::string, Weight> weights;
};

template <class T>
T named(const std::map<std::string, T>& all, const std::string& name) {
  const auto found = all.find(name);
  require(found != all.end(), "'", name, "' is missing");
  return found->second;
}

// Reads one JSON object by a list of fields, and refuses the keys that the list lacks.
class ObjectReader {
 public:
  ObjectReader(const Json& json, const std::string& key, const Referents& referents)
      : json_(json), referents_(referents) {
    require(json.is_object(), "'", key, "' must be an object");
  }

  template <class T>
  void operator()(const std::string& key, T& member, FieldUse use = kPlain) {
    known_.push_back(key);
    const bool may_be_absent = use == kDefaulted || kIsA<T, std::optional>;
    if (!may_be_absent || find_field(json_, key) != nullptr) read(field(json_, key), key, member);
  }
  void operator()(const std::string& key, const Descriptive& /*tag*/) { known_.push_back(key); }

  const Json& collection(const std::string& key, Json::value_t kind) {
    known_.push_back(key);
    const Json& json = field(json_, key);
    require(json.type() == kind, "'", key, "' must be a JSON ", Json(kind).type_name());
    return json;
  }

  template <HasFields Part>
  void read_whole(Part& part) {
    Part::fields(part, *this);
    refuse_the_rest();
    if constexpr (requires { part.check(); }) part.check();
  }

  void refuse_the_rest() const {
    for (const auto& item : json_.items()) {
      require(std::ranges::count(known_, item.key()) > 0, "'", item.key(),
              "' is not a field of this release");
    }
  }

 private:
  template <class T>
  void read(const Json& json, const std::string& key, T& member) const {
    if constexpr (kIsA<T, std::optional>) {
      read(json, key, member.emplace());
    } else if constexpr (kIsA<T, std::vector>) {
      require(json.is_array(), "'", key, "' must be a list");
      for (const Json& each : json) read(each, key, member.emplace_back());
    } else if constexpr (std::is_enum_v<T>) {
      const auto name = as<std::string>(json, key);
      const auto names = names_of(member);
      const auto index = std::find(names.begin(), names.end(), name) - names.begin();
      require(index < std::ssize(names), "'", key, "' has the unknown value '", name, "'");
      member = static_cast<T>(index);
    } else if constexpr (HasFields<T>) {
      ObjectReader(json, key, referents_).read_whole(member);
    } else {
      member = as<T>(json, key);
    }
  }

  void read(const Json& json, const std::string& key, Constant& constant) const {
    ObjectReader(json, key, referents_).read_whole(constant);
    const std::size_t size = referents_.data_size;
    require(constant.offset % kAlignment == 0, "'", key, "' is not aligned to ", kAlignment,
            " bytes");
    require(constant.offset <= size && constant.size <= size - constant.offset, "'", key,
            "' lies outside the data section");
  }
  static void read(const Json& json, const std::string& key, std::int8_t& level) {
    require(json.is_number_integer() && std::abs(json.get<double>()) <= INT8_MAX, "'", key,
            "' must hold small integers");
    level = json.get<std::int8_t>();
  }
  void read(const Json& json, const std::string& key, Value& value) const {
    value = named(referents_.values, as<std::string>(json, key));
  }
  void read(const Json& json, const std::string& key, Weight& weight) const {
    weight = named(referents_.weights, as<std::string>(json, key));
  }

  const Json& json_;
  const Referents& referents_;
  std::vector<std::string> known_;
};

// Puts the part's kind and name before any fault.
void naming_faults(std::string_view kind, const std::string& name, const auto& read) {
  try {
    read();
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(message(kind, " '", name, "': ", error.what()));
  }
}

template <class Part>
std::map<std::string, Part> read_named(std::string_view kind, const Json& json,
                                       const Referents& referents) {
  std::map<std::string, Part> parts;
  for (const auto& item : json.items()) {
    const std::string& name = item.key();
    naming_faults(kind, name,
                  [&] { ObjectReader(item.value(), name, referents).read_whole(parts[name]); });
  }
  return parts;
}

AnyOp blank_operation(const std::string& kind) {
  std::optional<AnyOp> blank;
  for_each_operation_type([&]<class Op>(const Op& op) {
    if (Op::kName == kind) blank = op;
  });
  if (!blank) throw std::runtime_error(message("'", kind, "' is not an operation of this release"));
  return *blank;
}

void read_operations(ObjectReader& stored, Referents& referents, Plan& plan) {
  constexpr auto kObject = Json::value_t::object;
  referents.values = read_named<Value>("value", stored.collection("values", kObject), referents);
  referents.weights =
      read_named<Weight>("weight", stored.collection("weights", kObject), referents);
  for (auto& [name, weight] : referents.weights) weight.name = name;
  for (const Json& json : stored.collection("operations", Json::value_t::array)) {
    Operation& operation = plan.operations.emplace_back();
    ObjectReader reader(json, "operations", referents);
    reader("name", operation.name);
    naming_faults("operation", operation.name, [&] {
      std::string kind;
      reader("op", kind);
      operation.op = blank_operation(kind);
      reader.read_whole(operation);
      check_operation(plan, operation);
    });
  }
}

// A further program is a plan of its own, in the same data section.
Plan read_vision(const Json& json, const Plan& decoder, std::size_t data_size) {
  constexpr auto kObject = Json::value_t::object;
  Referents referents{data_size};
  ObjectReader stored(json, "vision", referents);
  Plan plan{.target = decoder.target, .vocab_size = 1, .num_logits = 1};
  stored("tower", plan.tower.emplace());
  stored("image_width", plan.image_width);
  stored("arena_bytes_per_row", plan.arena_bytes_per_row);
  check_plan_sizes(plan);
  read_operations(stored, referents, plan);
  ObjectReader outputs(stored.collection("outputs", kObject), "outputs", referents);
  outputs("features", plan.features);
  outputs.refuse_the_rest();
  stored.refuse_the_rest();
  check_vision(plan, decoder);
  return plan;
}

void read_programs(ObjectReader& stored, const Referents& referents, Plan& plan) {
  constexpr auto kObject = Json::value_t::object;
  ObjectReader programs(stored.collection("programs", kObject), "programs", referents);
  naming_faults("program", "vision", [&] {
    plan.vision = std::make_shared<const Plan>(
        read_vision(programs.collection("vision", kObject), plan, referents.data_size));
  });
  programs.refuse_the_rest();
}

}  // namespace

Plan read_plan(std::span<const std::byte> text, std::size_t data_size) {
  const Json json = parse_json(text);
  Referents referents{data_size};
  ObjectReader stored(json, "plan", referents);
  Plan plan;
  stored("target", plan.target);
  stored("vocab_size", plan.vocab_size);
  stored("rank", plan.rank, kDefaulted);
  stored("world_size", plan.world_size, kDefaulted);
  stored("first_logit", plan.first_logit, kDefaulted);
  plan.num_logits = plan.vocab_size;
  stored("num_logits", plan.num_logits, kDefaulted);
  stored("arena_bytes_per_row", plan.arena_bytes_per_row);
  stored("max_short_length", plan.max_short_length);
  stored("inputs", plan.inputs, kDefaulted);
  stored("outputs", plan.outputs, kDefaulted);
  stored("kv_groups", plan.kv_groups);
  stored("state_bytes", plan.state_bytes, kDefaulted);
  stored("image_width", plan.image_width, kDefaulted);
  check_plan_sizes(plan);
  if (plan.target == "tensorrt") {
    TensorRtEngine& engine = plan.tensorrt.emplace();
    stored("tensorrt", engine);
    stored("logits_width", plan.logits_width);
    stored("weights", kDescriptive);
    check_tensorrt_plan(plan, engine);
  } else {
    read_operations(stored, referents, plan);
    stored("sources", kDescriptive);
    stored("draft_head", plan.draft_head);
    const Value logits = named(referents.values, plan.outputs.pooled.value_or(plan.outputs.logits));
    check_logits(plan, logits);
    plan.logits_width = logits.width;
    if (json.contains("programs")) read_programs(stored, referents, plan);
  }
  stored.refuse_the_rest();
  return plan;
}

}  // namespace trtstack
