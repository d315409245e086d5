#include "runtime/engine/operands.h"

#include <algorithm>
#include <numeric>

#include "runtime/engine/checks.h"
#include "support/arithmetic.h"

namespace trtstack {

std::size_t bytes_of(DataType type, std::size_t count) {
  constexpr std::array<std::size_t, names_of(DataType{}).size()> kBits{32, 16, 16, 8, 32, 8,
                                                                       4,  8,  4,  4, 4,  16};
  static_assert(kBits.back() != 0, "each type needs its bits");
  return ceil_div(count * kBits.at(static_cast<std::size_t>(type)), 8);
}

void Weight::check() const {
  check_range("rows", rows, kMaxWidth);
  check_range("columns", columns, kMaxWidth);
  require(group_size > 0 && columns % group_size == 0, "groups of ", group_size, " do not divide ",
          columns, " columns");
  check_array("permutation", permutation, DataType::kInt32, columns);
  check_array("pre_quant_scale", pre_quant_scale, DataType::kFloat32, columns);
  const bool is_static = activations == ActivationFormat::kFloat8Static ||
                         activations == ActivationFormat::kInt8Static;
  const bool is_scaled =
      is_static || (activations == ActivationFormat::kFloat4Blocks && activation_scale);
  require(is_scaled ? activation_scale > 0.0F : !activation_scale,
          "static activations, and no others, need a positive 'activation_scale'");
  check_array("row_scales", row_scales, DataType::kFloat32, rows);
  const bool is_table = table.size() == 16 && std::ranges::is_sorted(table) &&
                        table.front() >= -64 && table.back() <= 63;
  require(element == DataType::kLut4 ? is_table : table.empty(),
          "lut4, and no other element, needs a 'table' of 16 ascending levels from -64 to 63");
  require(element != DataType::kMxfp4 || group_size == 32, "mxfp4 comes in groups of 32");
  require(element != DataType::kNvfp4 || group_size == 16, "nvfp4 comes in groups of 16");
}

void KvGroup::check() const {
  check_range("num_layers", num_layers, kMaxLayersOrHeads);
  check_range("num_kv_heads", num_kv_heads, kMaxLayersOrHeads);
  check_range("head_size", head_size, kMaxLayersOrHeads);
  require(window != 0, "an attention window is empty");
  require(window || !chunked, "a 'chunked' KV group needs a 'window'");
  require(lookahead == 0 || (lookahead <= kMaxWidth && kind == CacheKind::kPagedKv && !chunked),
          "a KV group with a 'lookahead' is neither latent nor chunked");
  check_range("period", period, kind == CacheKind::kLatent && !window ? kMaxLayersOrHeads : 1);
  require(kind != CacheKind::kLatent || (num_kv_heads == 1 && !chunked && is_plain_float(dtype)),
          "a latent KV group has one head, no chunks, and floats of 16 or 32 bits");
  require(!stored_bytes_per_token || stored_bytes_per_token == bytes_per_token(),
          "a KV group's 'bytes_per_token' is not the ", bytes_per_token(), " of its layers");
}

std::size_t KvGroup::bytes_per_head() const {
  const bool has_scale = dtype == DataType::kInt8 || dtype == DataType::kInt16;
  return bytes_of(dtype, head_size) + (has_scale ? sizeof(std::uint16_t) : 0);
}

std::int32_t KvGroup::tokens_per_row() const {
  constexpr std::int32_t kSmallestBlock = 16;
  return std::gcd(std::gcd(period, kSmallestBlock), head_size);
}

std::size_t KvGroup::bytes_per_token() const {
  if (kind == CacheKind::kLatent) return num_layers * bytes_per_head() / tokens_per_row();
  return std::size_t{2} * num_layers * num_kv_heads * bytes_per_head();
}

}  // namespace trtstack
