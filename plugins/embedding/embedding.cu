#include "common/row_tile.cuh"
#include "common/row_width.h"
#include "embedding/embedding.h"

namespace trtstack::cuda {
namespace {

constexpr int kVectors = 2;

__device__ __forceinline__ void unpack_int8(uint2 bytes, float scale,
                                            float (&values)[kVectorSize]) {
#pragma unroll
  for (int j = 0; j < kVectorSize; ++j) {
    const std::uint32_t word = j < 4 ? bytes.x : bytes.y;
    values[j] = static_cast<float>(static_cast<std::int8_t>(word >> (8 * (j % 4)))) * scale;
  }
}

__device__ __forceinline__ void unpack_e4m3(uint2 bytes, float scale,
                                            float (&values)[kVectorSize]) {
  const auto pair = [](std::uint32_t word) {
    return e4m3_pair_to_half_pair(static_cast<std::uint16_t>(word));
  };
  unpack_vector<__half>({pair(bytes.x), pair(bytes.x >> 16U), pair(bytes.y), pair(bytes.y >> 16U)},
                        values);
#pragma unroll
  for (float& value : values) value *= scale;
}

template <typename T, bool kFp8Table>
__global__ void __launch_bounds__(kMaxRowThreads)
    embedding_kernel(const EmbeddingArguments arguments) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const std::int64_t row_vectors = arguments.width / kVectorSize;
  const std::int32_t mark = arguments.tokens[blockIdx.x] & arguments.second_text_bit;
  const std::int32_t token = arguments.tokens[blockIdx.x] - mark - arguments.first_token;
  const bool in_table = token >= 0 && token < arguments.table_rows;
  RowTile<T, kVectors> row(arguments.width);
  row.for_each([&](int i, int column, std::int64_t) {
    float values[kVectorSize] = {};
    const std::int64_t index = token * row_vectors + column;
    if (in_table && kFp8Table) {
      unpack_e4m3(static_cast<const uint2*>(arguments.table)[index], arguments.table_scales[token],
                  values);
    } else if (in_table && arguments.table_scales) {
      unpack_int8(static_cast<const uint2*>(arguments.table)[index], arguments.table_scales[token],
                  values);
    } else if (in_table) {
      unpack_vector<T>(static_cast<const uint4*>(arguments.table)[index], values);
    }
#pragma unroll
    for (float& value : values) value = __fmul_rn(value, arguments.scale);
    if (arguments.position_table) {
      const std::int64_t position_index = arguments.positions[blockIdx.x] * row_vectors + column;
      float added[kVectorSize];
      unpack_vector<T>(static_cast<const uint4*>(arguments.position_table)[position_index], added);
#pragma unroll
      for (int j = 0; j < kVectorSize; ++j) values[j] += added[j];
    }
    if (mark != 0) {
      float added[kVectorSize];
      load_floats(arguments.second_text_bias, column, added);
#pragma unroll
      for (int j = 0; j < kVectorSize; ++j) values[j] += added[j];
    }
    row.set(i, values);
  });
  row.store({arguments.output});
}

}  // namespace

void launch_embedding(const EmbeddingArguments& arguments, cudaStream_t stream) {
  dispatch(arguments.type, [&]<typename T>() {
    using Row = RowTile<T, kVectors>;
    check_row_width("an embedding", arguments.width, Row::kMaxWidth);
    launch(arguments.fp8_table ? embedding_kernel<T, true> : embedding_kernel<T, false>,
           Row::shape(arguments.rows, arguments.width), stream, arguments);
  });
}

}  // namespace trtstack::cuda
