// The cases of `trtstack doctor --self-test`.
#include <utility>

#include "backends/self_test/case.h"
#include "support/arithmetic.h"

namespace trtstack::self_test {
namespace {

constexpr Constant kPresent{};

class Catalog {
 public:
  Catalog(DataType type, std::vector<Case>& cases) : type_(type), cases_(cases) {}

  void add_row_operations() {
    add(EmbeddingOp{.table = shaped({.element = type_}, 64, 768),
                    .position_table = shaped({.element = type_}, 64, 768),
                    .output = rows(768)});
    add(EmbeddingOp{.table = shaped({.element = DataType::kInt8}, 64, 4096), .output = rows(4096)});
    add(rms_norm(4096));
    add(NormOp{
        .kind = NormKind::kLayer, .bias = kPresent, .input = rows(768), .output = rows(768)});
    add(SelectRowsOp{rows(4096), rows(4096)});
  }

  // The shapes are those at which the choice of tiles differs: ragged, middling and very wide.
  void add_products() {
    for (const Weight& format : formats()) {
      add(product(format, 80, 1152, Activation::kIdentity));
      add(product(format, 4096, 1152, Activation::kIdentity));
      add(gated(format, 16896, 256));
    }
    const Weight wide{.element = type_};
    add(gated(wide, 36864, 32));
    for (const auto activation : {Activation::kGeluTanh, Activation::kGelu, Activation::kRelu}) {
      add(product(wide, 256, 64, activation));
    }
    for (const DataType element : {type_, DataType::kInt8}) {
      LinearOp head = product({.element = element}, 32000, 64, Activation::kIdentity);
      head.output.dtype = DataType::kFloat32;
      head.soft_cap = 1;
      add(head);
    }
    for (const auto inputs : {ActivationFormat::kFloat8Rows, ActivationFormat::kFloat8Static}) {
      const Weight fp8{.element = DataType::kFloat8E4M3, .activations = inputs};
      const Operation reader{.op = product(fp8, 256, 1024, Activation::kIdentity)};
      cases_.push_back({.type = type_, .operations = {{.op = rms_norm(1024)}, reader}});
      cases_.push_back({.type = type_, .operations = {{.op = gated(fp8, 2048, 128)}, reader}});
    }
  }

  void add_attention() {
    for (const DataType cache : {type_, DataType::kFloat8E4M3}) {
      add_attention({.num_heads = 2}, {.num_kv_heads = 2, .head_size = 64, .dtype = cache});
      add_attention({.num_heads = 3, .rope = rope(24)},
                    {.num_kv_heads = 1, .head_size = 96, .dtype = cache, .window = 1});
      for (const std::int32_t size : {128, 256}) {
        const std::int32_t heads = 512 / size;
        const auto qk_norm = cache == type_ ? std::optional(QkNorm{}) : std::nullopt;
        add_attention({.num_heads = heads, .qk_norm = qk_norm, .rope = rope(size / 2)},
                      {.num_kv_heads = 1, .head_size = size, .dtype = cache});
        add_attention({.num_heads = heads, .soft_cap = 1, .rope = rope(size / 2)},
                      {.num_kv_heads = 2, .head_size = size, .dtype = cache, .window = 1});
      }
    }
  }

  void add_experts() {
    constexpr std::int32_t kExperts = 6;
    for (Weight format : formats()) {
      if (has_fp8_activations(format)) continue;
      format.permutation = format.pre_quant_scale = std::nullopt;
      const Expert expert{shaped(format, 256, 128), shaped(format, 128, 128)};
      add(ExpertsOp{.experts = std::vector(kExperts - 1, expert),
                    .first_expert = 1,
                    .num_experts = kExperts,
                    .top_k = 2,
                    .router_logits = {.dtype = DataType::kFloat32, .width = round_up(kExperts, 16)},
                    .input = rows(128),
                    .output = rows(128)});
    }
  }

 private:
  std::vector<Weight> formats() const {
    return {{.element = type_},
            {.element = DataType::kInt8},
            {.element = DataType::kFloat8E4M3},
            {.element = DataType::kFloat8E4M3, .activations = ActivationFormat::kFloat8Rows},
            {.element = DataType::kInt4, .group_size = 128},
            {.element = DataType::kInt4,
             .group_size = 32,
             .zero_points = kPresent,
             .permutation = kPresent,
             .pre_quant_scale = kPresent}};
  }

  Value rows(std::int32_t width) const { return {.dtype = type_, .width = width}; }

  static Weight shaped(Weight format, std::int32_t outputs, std::int32_t inputs) {
    format.rows = outputs;
    format.columns = inputs;
    if (format.element != DataType::kInt4) format.group_size = inputs;
    return format;
  }

  static Rope rope(std::size_t pairs) {
    return {.inverse_frequencies = {.size = pairs * sizeof(float)}};
  }

  NormOp rms_norm(std::int32_t width) const {
    const Value row = rows(width);
    return {.input = row, .residual = row, .output = row, .sum = row};
  }

  LinearOp product(const Weight& format, std::int32_t outputs, std::int32_t inputs,
                   Activation activation) const {
    return {.weight = shaped(format, outputs, inputs),
            .bias = kPresent,
            .activation = activation,
            .input = rows(inputs),
            .output = rows(outputs)};
  }

  LinearOp gated(const Weight& format, std::int32_t outputs, std::int32_t inputs) const {
    return {.weight = shaped(format, outputs, inputs),
            .activation = Activation::kSilu,
            .gated = true,
            .input = rows(inputs),
            .output = rows(outputs / 2)};
  }

  void add_attention(AttentionOp op, const KvGroup& group) {
    op.qkv = rows((op.num_heads + 2 * group.num_kv_heads) * group.head_size);
    op.output = rows(op.num_heads * group.head_size);
    add(op);
    cases_.back().kv_group = group;
  }

  template <class Op>
  void add(Op op) {
    cases_.push_back({.type = type_, .operations = {{.op = std::move(op)}}});
  }

  DataType type_;
  std::vector<Case>& cases_;
};

}  // namespace

std::vector<Case> catalog(int cards) {
  std::vector<Case> cases;
  for (const std::int32_t vocab_size : {1003, 151'936}) {
    cases.push_back(sampler_case(DataType::kFloat16, vocab_size));
  }
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16}) {
    Catalog catalog(type, cases);
    catalog.add_row_operations();
    catalog.add_products();
    catalog.add_attention();
    catalog.add_experts();
    if (cards > 1) cases.push_back(all_reduce_case(type, 1024, 2));
  }
  cases.push_back(forwarding_case());
  return cases;
}

}  // namespace trtstack::self_test
