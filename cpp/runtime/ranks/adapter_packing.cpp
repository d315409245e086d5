#include "runtime/ranks/adapter_packing.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <stdexcept>

#include "support/arithmetic.h"
#include "support/message.h"

namespace trtstack {
namespace {

constexpr std::int64_t kArrayAlignment = 64;
constexpr int kMostExponent = 60;  // so that a product of two such powers is a normal float32

void require_of_adapter(bool holds, const Operation& operation, const auto&... fault) {
  if (holds) return;
  throw std::invalid_argument(
      message("the adapter does not fit '", operation.name, "': ", fault...));
}

// Not finite if any value is not. Magnitudes order as their bits do.
float peak_of(const std::vector<float>& values) {
  std::uint32_t peak = 0;
  for (const float *at = values.data(), *end = at + values.size(); at != end; ++at) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, at, sizeof(bits));
    bits &= 0x7FFFFFFFU;
    peak = bits > peak ? bits : peak;
  }
  return std::bit_cast<float>(peak);
}

class AdapterPacker {
 public:
  AdapterPacker(const Plan& plan, const AdapterFormat& format) : plan_(plan), format_(format) {
    reserve(sizeof(std::int64_t) * plan.operations.size());
  }

  // Checks a matrix, and finds its place.
  void add(const AdaptedMatrix& matrix) {
    if (matrix.operation < 0 || matrix.operation >= std::ssize(plan_.operations)) {
      throw std::invalid_argument(message("the engine has no operation ", matrix.operation));
    }
    const Operation& operation = plan_.operations[matrix.operation];
    auto [found, is_new] = tables_.try_emplace(matrix.operation);
    Table& table = found->second;
    if (is_new) {
      table.shapes = adaptable_matrices(operation);
      table.patches.resize(table.shapes.size());
      table.offset = reserve(sizeof(PackedPatch) * table.shapes.size());
    }
    require_of_adapter(matrix.matrix >= 0 && matrix.matrix < std::ssize(table.shapes), operation,
                       "it has no matrix ", matrix.matrix, " that takes one");
    Patch& patch = table.patches[matrix.matrix];
    require_of_adapter(patch.given == nullptr, operation, "a matrix is given twice");
    check(matrix, table.shapes[matrix.matrix], operation);
    patch = place(matrix, table.shapes[matrix.matrix], operation);
  }

  std::vector<std::byte> write() const {
    std::vector<std::byte> bytes(round_up(size_, kAdapterAlignment));
    for (const auto& [operation, table] : tables_) {
      std::memcpy(&bytes[sizeof(std::int64_t) * operation], &table.offset, sizeof(table.offset));
      for (std::size_t i = 0; i < table.patches.size(); ++i) {
        const Patch& patch = table.patches[i];
        if (patch.given == nullptr) continue;
        std::memcpy(&bytes[table.offset + i * sizeof(PackedPatch)], &patch.packed,
                    sizeof(PackedPatch));
        write(patch, table.shapes[i], bytes.data());
      }
    }
    return bytes;
  }

 private:
  struct Patch {
    const AdaptedMatrix* given = nullptr;
    PackedPatch packed{};
    std::vector<PackedPart> parts;
    float a_factor = 1;
    float b_factor = 1;
  };

  struct Table {
    std::int64_t offset = 0;
    std::vector<MatrixShape> shapes;
    std::vector<Patch> patches;
  };

  static void check(const AdaptedMatrix& matrix, MatrixShape shape, const Operation& operation) {
    require_of_adapter(!matrix.parts.empty(), operation, "a matrix has no parts");
    require_of_adapter(std::ssize(matrix.gains) <= shape.outputs, operation, "too many gains");
    require_of_adapter(std::isfinite(peak_of(matrix.gains)), operation, "a gain is not finite");
    const auto* embedding = std::get_if<EmbeddingOp>(&operation.op);
    require_of_adapter(embedding == nullptr || !embedding->position_table || matrix.gains.empty(),
                       operation, "DoRA is not supported where positions are added to tokens");
    for (const AdapterPart& part : matrix.parts) {
      require_of_adapter(part.rank > 0 && !part.outputs.empty(), operation, "a part is empty");
      const auto [first, last] = std::ranges::minmax(part.outputs);
      require_of_adapter(first >= 0 && last < shape.outputs &&
                             std::ssize(part.a) == std::int64_t{part.rank} * shape.inputs &&
                             std::ssize(part.b) == part.rank * std::ssize(part.outputs),
                         operation, "its matrix has ", shape.outputs, " outputs and ", shape.inputs,
                         " inputs");
    }
  }

  static float factor_for(const AdaptedMatrix& matrix, std::vector<float> AdapterPart::* which,
                          const Operation& operation) {
    float largest = 0;
    for (const AdapterPart& part : matrix.parts) {
      const float peak = peak_of(part.*which);
      require_of_adapter(peak < std::ldexp(1.0F, kMostExponent), operation,
                         "it holds values that are NaN, infinite or nearly so");
      largest = std::max(largest, peak);
    }
    int exponent = 0;
    std::frexp(largest, &exponent);
    return std::ldexp(1.0F, -std::max(exponent, -kMostExponent));
  }

  Patch place(const AdaptedMatrix& matrix, MatrixShape shape, const Operation& operation) {
    Patch patch{.given = &matrix,
                .a_factor = factor_for(matrix, &AdapterPart::a, operation),
                .b_factor = factor_for(matrix, &AdapterPart::b, operation)};
    PackedPatch& packed = patch.packed;
    packed.is_float32 = format_.keeps_float32 && shape.element == DataType::kFloat32 ? 1 : 0;
    packed.scale = 1 / (patch.a_factor * patch.b_factor);
    packed.num_parts = static_cast<std::int32_t>(matrix.parts.size());
    packed.parts = reserve(sizeof(PackedPart) * matrix.parts.size());
    for (const AdapterPart& part : matrix.parts) {
      const auto [first, last] = std::ranges::minmax(part.outputs);
      const bool alternates = std::ranges::all_of(
          part.outputs, [parity = first % 2](std::int32_t output) { return output % 2 == parity; });
      PackedPart own{.first_output = first - first % kAdapterOutputTile,
                     .end_output = round_up(last + 1, kAdapterOutputTile),
                     .step = alternates ? 2 : 1,
                     .parity = alternates ? first % 2 : 0,
                     .first_rank = packed.num_ranks,
                     .num_ranks = round_up(part.rank, format_.rank_multiple)};
      own.b = reserve(element_bytes(packed) * own.num_ranks *
                      ((own.end_output - own.first_output) / own.step));
      packed.num_ranks += own.num_ranks;
      patch.parts.push_back(own);
    }
    packed.num_ranks = round_up(packed.num_ranks, kAdapterRankTile);
    packed.a = reserve(element_bytes(packed) * packed.num_ranks * shape.inputs);
    if (!matrix.gains.empty()) {
      packed.gains = reserve(sizeof(float) * round_up(shape.outputs, kAdapterOutputTile));
    }
    return patch;
  }

  void write(const Patch& patch, MatrixShape shape, std::byte* bytes) const {
    const PackedPatch& packed = patch.packed;
    std::memcpy(bytes + packed.parts, patch.parts.data(), sizeof(PackedPart) * patch.parts.size());
    const auto write_row = [&](std::int64_t array, std::size_t row, std::size_t columns,
                               std::span<const float> values, float factor) {
      const std::size_t panel = format_.panel_rows;
      const std::size_t first = row / panel * panel * columns + row % panel;
      format_.write_row(values, factor, packed.is_float32 != 0,
                        bytes + array + first * element_bytes(packed));
    };
    for (std::size_t i = 0; i < patch.parts.size(); ++i) {
      const PackedPart& own = patch.parts[i];
      const AdapterPart& part = patch.given->parts[i];
      const auto [inputs, rank] = std::pair<std::size_t, std::size_t>(shape.inputs, part.rank);
      for (std::size_t r = 0; r < rank; ++r) {
        write_row(packed.a, own.first_rank + r, inputs, {&part.a[r * inputs], inputs},
                  patch.a_factor);
      }
      for (std::size_t row = 0; row < part.outputs.size(); ++row) {
        write_row(own.b, (part.outputs[row] - own.first_output) / own.step, own.num_ranks,
                  {&part.b[row * rank], rank}, patch.b_factor);
      }
    }
    if (packed.gains == 0) return;
    std::vector<float> gains = patch.given->gains;
    gains.resize(round_up(shape.outputs, kAdapterOutputTile), 1);
    std::memcpy(bytes + packed.gains, gains.data(), sizeof(float) * gains.size());
  }

  static std::size_t element_bytes(const PackedPatch& patch) {
    return patch.is_float32 != 0 ? sizeof(float) : sizeof(std::uint16_t);
  }

  std::int64_t reserve(std::size_t bytes) {
    const std::int64_t offset = size_;
    size_ += round_up(static_cast<std::int64_t>(bytes), kArrayAlignment);
    return offset;
  }

  const Plan& plan_;
  const AdapterFormat& format_;
  std::map<std::int32_t, Table> tables_;  // by operation
  std::int64_t size_ = 0;
};

}  // namespace

std::vector<MatrixShape> adaptable_matrices(const Operation& operation) {
  std::vector<MatrixShape> shapes;
  if (const auto* embedding = std::get_if<EmbeddingOp>(&operation.op)) {
    shapes.push_back({embedding->table.columns, embedding->table.rows, embedding->table.element});
  } else if (const auto* linear = std::get_if<LinearOp>(&operation.op)) {
    shapes.push_back({linear->weight.rows, linear->weight.columns, linear->weight.element});
  } else if (const auto* mixture = std::get_if<ExpertsOp>(&operation.op)) {
    for (const Expert& expert : mixture->experts) {
      for (const Weight* weight : {&expert.gate_up, &expert.down}) {
        shapes.push_back({weight->rows, weight->columns, weight->element});
      }
    }
  }
  return shapes;
}

std::vector<std::byte> pack_adapter(const Adapter& adapter, const Plan& plan,
                                    const AdapterFormat& format) {
  AdapterPacker packer(plan, format);
  for (const AdaptedMatrix& matrix : adapter) {
    if (matrix.plan < 0 || matrix.plan >= plan.world_size) {
      throw std::invalid_argument(message("the engine has no rank ", matrix.plan));
    }
    if (matrix.plan == plan.rank) packer.add(matrix);
  }
  return packer.write();
}

}  // namespace trtstack
