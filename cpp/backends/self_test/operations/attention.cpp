#include <cmath>

#include "backends/self_test/operations.h"
#include "backends/self_test/steps.h"

namespace trtstack::self_test {
namespace {

constexpr std::int32_t kWindow = 77;
constexpr std::int32_t kChunk = 3 * kBlockTokens;

Rope rope(std::size_t pairs) { return {.inverse_frequencies = {.size = pairs * sizeof(float)}}; }

void add_attention(Catalog& catalog, AttentionOp op, const KvGroup& group) {
  const std::int32_t written_heads = op.shares_kv ? 0 : 2 * group.num_kv_heads;
  op.qkv = catalog.rows((op.num_heads + written_heads) * group.head_size);
  op.output = catalog.rows(op.num_heads * group.head_size);
  Case& test = catalog.add(op);
  test.kv_group = group;
  test = with_kv_writer(test);
}

}  // namespace

Case with_kv_writer(Case test) {
  const auto* reader = test.only<AttentionOp>();
  if (reader == nullptr || !reader->shares_kv || !test.kv_group) return test;
  AttentionOp writer{.num_heads = reader->num_heads, .qkv = reader->qkv, .output = reader->output};
  writer.qkv.width += 2 * test.kv_group->num_kv_heads * test.kv_group->head_size;
  test.operations.insert(test.operations.begin(), {.op = writer});
  return test;
}

template <>
void add_cases<AttentionOp>(Catalog& catalog) {
  for (const DataType cache : {catalog.type, DataType::kFloat8E4M3}) {
    add_attention(catalog, {.num_heads = 2}, {.num_kv_heads = 2, .head_size = 64, .dtype = cache});
    add_attention(catalog, {.num_heads = 3, .rope = rope(24), .position_scale = PositionScale{}},
                  {.num_kv_heads = 1, .head_size = 96, .dtype = cache, .window = 1});
    for (const std::int32_t size : {128, 256}) {
      const std::int32_t heads = 512 / size;
      const auto qk_norm = cache == catalog.type ? std::optional(QkNorm{}) : std::nullopt;
      add_attention(catalog, {.num_heads = heads, .qk_norm = qk_norm, .rope = rope(size / 2)},
                    {.num_kv_heads = 1, .head_size = size, .dtype = cache});
      add_attention(catalog, {.num_heads = heads, .soft_cap = 1, .rope = rope(size / 2)},
                    {.num_kv_heads = 2, .head_size = size, .dtype = cache, .window = 1});
    }
    add_attention(catalog, {.num_heads = 2, .rope = rope(32), .sinks = kPresent},
                  {.num_kv_heads = 1, .head_size = 64, .dtype = cache, .window = 1});
    const auto qkv_norm =
        cache == catalog.type ? std::optional(QkNorm{.normalizes_v = true}) : std::nullopt;
    add_attention(catalog, {.num_heads = 2, .qk_norm = qkv_norm, .rope = rope(256)},
                  {.num_kv_heads = 1, .head_size = 512, .dtype = cache});
  }
  add_attention(
      catalog, {.num_heads = 2, .rope = rope(32)},
      {.num_kv_heads = 1, .head_size = 64, .dtype = catalog.type, .window = 1, .chunked = true});
  Rope with_axes = rope(32);
  with_axes.axes.resize(with_axes.num_pairs());
  add_attention(
      catalog, {.num_heads = 2, .rope = with_axes},
      {.num_kv_heads = 1, .head_size = 64, .dtype = catalog.type, .window = 1, .lookahead = 1});
  add_attention(catalog, {.num_heads = 2, .qk_norm = QkNorm{}, .rope = rope(32), .shares_kv = true},
                {.num_kv_heads = 1, .head_size = 64, .dtype = catalog.type});
}

template <>
std::string describe(const AttentionOp& op, const Case& test) {
  const KvGroup& group = *test.kv_group;
  return message(
      "attention: ", op.num_heads, "/", group.num_kv_heads, " heads of ", group.head_size, ", ",
      name_of(group.dtype), " cache",
      op.rope ? message(", RoPE over ", 2 * op.rope->num_pairs()) : "",
      note(group.window.has_value(), group.chunked ? "chunks" : "window"),
      note(op.rope && !op.rope->axes.empty(), "axes"), note(group.lookahead > 0, "two-way images"),
      note(op.qk_norm.has_value(), "QK norm"),
      note(op.qk_norm && op.qk_norm->normalizes_v, "V norm"), note(op.sinks.has_value(), "sinks"),
      note(op.shares_kv, "shared KV"), note(op.position_scale.has_value(), "scaled queries"),
      note(op.soft_cap.has_value(), "soft cap"));
}

template <>
void fill(AttentionOp& op, Planner& planner) {
  planner.result.plan.kv_groups = {*planner.test.kv_group};
  KvGroup& group = planner.result.plan.kv_groups.front();
  group.num_layers = 2;
  if (group.lookahead > 0) group.lookahead = kMaxWidth;
  if (group.window) group.window = group.chunked ? kChunk : kWindow;
  op.kv_group = 0;
  op.kv_layer = 1;
  op.scale = 1.5F / std::sqrt(static_cast<float>(group.head_size));
  const bool is_fp8 = group.dtype == DataType::kFloat8E4M3;
  op.k_scale = is_fp8 ? 0.125F : 1;
  op.v_scale = is_fp8 ? 0.03125F : 1;
  if (op.soft_cap) op.soft_cap = kSoftCap;
  if (op.qk_norm) {
    op.qk_norm = {planner.floats(group.head_size, 0.5F, 1.5F),
                  planner.floats(group.head_size, 0.5F, 1.5F), kEpsilon, op.qk_norm->normalizes_v};
  }
  if (op.sinks) op.sinks = planner.floats(op.num_heads, 1, 5);
  if (op.position_scale) op.position_scale = {0.1F, 30, 1};
  if (op.rope) planner.fill(*op.rope);
}

}  // namespace trtstack::self_test
