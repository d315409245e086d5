// Stands in for CUTLASS's kernels. It gets the arguments that they would get, from the same choice
// of tiles, puts them through CUTLASS's own checks, and adds in the emulated tensor cores' order.
#include <cmath>
#include <tuple>
#include <vector>

#include "common/check.h"
#include "cuda/emulator/api.h"
#include "cuda/emulator/cutlass_on_host.h"
#include "cuda/emulator/hopper.h"
#include "dense_gemm/cutlass_sm80.h"
#include "dense_gemm/cutlass_sm90.h"

namespace trtstack::cuda {
namespace {

using emulator::Operand;

struct Matrix {
  Operand type;
  const void* data;
  int rows;
  std::int64_t stride;

  [[nodiscard]] int element_bytes() const { return type == Operand::kE4m3 ? 1 : 2; }

  [[nodiscard]] std::vector<float> read(int width) const {
    emulator::require_device_memory(data, ((rows - 1) * stride + width) * element_bytes());
    std::vector<float> values(std::size_t{1} * rows * width);
    for (std::size_t i = 0; i < values.size(); ++i) {
      const std::size_t offset = (i / width * stride + i % width) * element_bytes();
      values[i] = emulator::widen(type, static_cast<const std::byte*>(data) + offset);
    }
    return values;
  }
};

template <typename Element>
Matrix matrix(const Element* data, int rows, std::int64_t stride) {
  constexpr Operand kType = std::is_same_v<Element, cutlass::half_t>       ? Operand::kFloat16
                            : std::is_same_v<Element, cutlass::bfloat16_t> ? Operand::kBFloat16
                                                                           : Operand::kE4m3;
  return {kType, data, rows, stride};
}

std::vector<float> read_terms(const float* terms, int count, float otherwise) {
  if (terms == nullptr) return std::vector<float>(count, otherwise);
  emulator::require_device_memory(terms, count * sizeof(float));
  return {terms, terms + count};
}

float dot(const float* a, const float* b, int k, int step) {
  float sum = 0;
  for (int first = 0; first < k; first += step) {
    float products = 0;
    for (int i = first; i < first + step; ++i) products += a[i] * b[i];
    sum += products;
  }
  return sum;
}

template <typename Output>
struct Product {
  Matrix input;
  Matrix weight;
  int k;
  Fp8Scales scales;
  const float* bias;
  Output* output;
  std::int64_t output_stride;

  void operator()() const {
    const std::vector<float> x = input.read(k);
    const std::vector<float> w = weight.read(k);
    const std::vector<float> row_scales = read_terms(scales.input, input.rows, 1);
    const std::vector<float> column_scales = read_terms(scales.weight, weight.rows, 1);
    const std::vector<float> biases = read_terms(bias, weight.rows, 0);
    emulator::require_device_memory(
        output, ((input.rows - 1) * output_stride + weight.rows) * sizeof(Output));
    for (std::int64_t row = 0; row < input.rows; ++row) {
      for (std::int64_t n = 0; n < weight.rows; ++n) {
        const float sum = dot(&x[row * k], &w[n * k], k, 32 / input.element_bytes());
        output[row * output_stride + n] =
            Output(std::fma(sum * column_scales[n], row_scales[row], biases[n]));
      }
    }
  }

  void enqueue(cudaStream_t stream) const {
    check(emulator::enqueue(stream, *this), "launching a CUTLASS kernel");
  }
};

struct Sm90StandIn {
  template <typename Gemm>
  static void run(const typename Gemm::Kernel::Arguments& arguments, cudaStream_t stream) {
    static_assert(Gemm::Kernel::SharedStorageSize <= 227 << 10);
    Gemm::require_implementable(arguments);
    const auto& [mainloop, epilogue] = std::tie(arguments.mainloop, arguments.epilogue);
    const auto [rows, n, k] = arguments.problem_shape;
    Fp8Scales scales;
    const float* bias = nullptr;
    if constexpr (Gemm::kFp8) {
      scales = {epilogue.thread.op_1.ptr_col, epilogue.thread.op_0.op_1.ptr_row};
      bias = epilogue.thread.op_2.ptr_row;
    } else {
      bias = epilogue.thread.op_1.ptr_row;
    }
    using Output = typename Gemm::Kernel::ElementD;
    Product<Output>{matrix(mainloop.ptr_A, rows, cute::get<0>(mainloop.dA)),
                    matrix(mainloop.ptr_B, n, cute::get<0>(mainloop.dB)),
                    k,
                    scales,
                    bias,
                    const_cast<Output*>(epilogue.ptr_D),
                    cute::get<0>(epilogue.dD)}
        .enqueue(stream);
  }
};

struct Sm80StandIn {
  template <typename Gemm>
  static void run(const typename Gemm::Arguments& arguments, cudaStream_t stream) {
    const DenseProblem& problem = arguments.problem;
    const auto enqueue = [&]<typename Output>(Output* output) {
      Product<Output>{matrix(arguments.input.data(), problem.rows, arguments.input.stride(0)),
                      matrix(arguments.weight.data(), problem.n, arguments.weight.stride(0)),
                      problem.k,
                      problem.scales,
                      problem.bias,
                      output,
                      problem.output_stride}
          .enqueue(stream);
    };
    if (problem.float32_output) {
      enqueue(static_cast<float*>(problem.output));
    } else if (problem.type == HalfType::kFloat16) {
      enqueue(static_cast<cutlass::half_t*>(problem.output));
    } else {
      enqueue(static_cast<cutlass::bfloat16_t*>(problem.output));
    }
  }
};

}  // namespace

void run_cutlass_16bit_sm90(const DenseProblem& problem, int multiprocessors, cudaStream_t stream) {
  sm90::run_16bit<Sm90StandIn>(problem, multiprocessors, stream);
}

void run_cutlass_fp8_sm90(const DenseProblem& problem, int multiprocessors, cudaStream_t stream) {
  sm90::run_fp8<Sm90StandIn>(problem, multiprocessors, stream);
}

void run_cutlass_sm80(const DenseProblem& problem, int multiprocessors, cudaStream_t stream) {
  sm80::run<Sm80StandIn>(problem, multiprocessors, stream);
}

}  // namespace trtstack::cuda
