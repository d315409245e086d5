// encoder_kernels.h in plain C++. Attention stays in floats, whatever it is allowed.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/kernels/encoder_kernels.h"

namespace trtstack::cpu {
namespace {

void attend_to_whole_text(const HeadAttention& head) {
  float* const weights = head.scratch;
  for (int query = 0; query < head.num_queries; ++query) {
    const float* q = head.queries + query * head.stride;
    for (int key = 0; key < head.num_keys; ++key) {
      weights[key] = head.scale *
                     std::inner_product(q, q + head.head_size, head.keys + key * head.stride, 0.F);
    }
    const float largest = kPortableKernels.maximum(weights, head.num_keys);
    const float total = kPortableKernels.exponentiate(weights, head.num_keys, largest, weights);
    float* output = head.output + query * head.output_stride;
    std::fill_n(output, head.head_size, 0.0F);
    for (int key = 0; key < head.num_keys; ++key) {
      const float* value = head.values + key * head.stride;
      for (int i = 0; i < head.head_size; ++i) output[i] += weights[key] / total * value[i];
    }
  }
}

}  // namespace

const EncoderKernels kPortableEncoderKernels{.attend = attend_to_whole_text};

}  // namespace trtstack::cpu
