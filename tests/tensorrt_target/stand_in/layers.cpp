// The ONNX operations that the builder emits, in float32, each rounded to its output's type.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>

#include "cuda/emulator/api.h"
#include "network.h"

namespace trtstack::stand_in {
namespace {

template <class Body>
auto with_type(trt::DataType type, const Body& body) {
  if (type == trt::DataType::kHALF) return body(__half{});
  if (type == trt::DataType::kBF16) return body(__nv_bfloat16{});
  if (type == trt::DataType::kFP8) return body(__nv_fp8_e4m3{});  // saturates, as ONNX's does
  if (type == trt::DataType::kBOOL) return body(bool{});
  if (type == trt::DataType::kINT32) return body(std::int32_t{});
  if (type == trt::DataType::kINT64) return body(std::int64_t{});
  require(type == trt::DataType::kFLOAT, "the stand-in lacks the type ", static_cast<int>(type));
  return body(float{});
}

struct Matrix {
  explicit Matrix(const Tensor& tensor)
      : rows(tensor.rows), width(tensor.width), values(rows * width) {
    emulator::require_device_memory(tensor.data, tensor.bytes());
    with_type(tensor.type, [&]<class T>(T) {
      const auto* first = reinterpret_cast<const T*>(tensor.data);
      std::transform(first, first + values.size(), values.begin(),
                     [](T value) { return static_cast<float>(value); });
    });
  }

  // An axis of one is broadcast.
  float operator()(std::int64_t r, std::int64_t c) const {
    return values.at((rows == 1 ? 0 : r) * width + (width == 1 ? 0 : c));
  }
  std::span<const float> row(std::int64_t r) const {
    return std::span(values).subspan(r * width, width);
  }
  std::int64_t index(std::int64_t i) const { return static_cast<std::int64_t>(values.at(i)); }

  std::int64_t rows;
  std::int64_t width;
  std::vector<float> values;
};

float gelu_tanh(float x) {
  const float inner = std::sqrt(2 / std::numbers::pi_v<float>) * (x + 0.044715F * x * x * x);
  return x * (1 + std::tanh(inner)) / 2;
}

const std::map<std::string, float (*)(float, float)> kElementwise = {
    {"Cast", [](float x, float) { return x; }},
    {"Unsqueeze", [](float x, float) { return x; }},  // a vector is a column already
    {"Abs", [](float x, float) { return std::abs(x); }},
    {"Sqrt", [](float x, float) { return std::sqrt(x); }},
    {"Log", [](float x, float) { return std::log(x); }},
    {"Sigmoid", [](float x, float) { return 1 / (1 + std::exp(-x)); }},
    {"Tanh", [](float x, float) { return std::tanh(x); }},
    {"Gelu.tanh", [](float x, float) { return gelu_tanh(x); }},
    {"Add", [](float x, float y) { return x + y; }},
    {"Sub", [](float x, float y) { return x - y; }},
    {"Mul", [](float x, float y) { return x * y; }},
    {"Div", [](float x, float y) { return x / y; }},
    {"Max", [](float x, float y) { return std::max(x, y); }},
    {"Min", [](float x, float y) { return std::min(x, y); }},
    {"Equal", [](float x, float y) { return x == y ? 1.0F : 0.0F; }},
    {"QuantizeLinear", [](float x, float scale) { return x / scale; }},
    {"DequantizeLinear", [](float x, float scale) { return x * scale; }},
};

// Gives the output's element at a row and a column.
std::function<float(std::int64_t, std::int64_t)> formula(const Node& node,
                                                         const std::vector<Matrix>& in) {
  const Matrix& x = in[0];
  const Matrix& y = in.size() > 1 ? in[1] : x;
  if (const auto found = kElementwise.find(node.op); found != kElementwise.end()) {
    return [&, function = found->second](auto r, auto c) { return function(x(r, c), y(r, c)); };
  }
  if (node.op == "Gemm") {
    return [&](auto r, auto c) {
      return std::inner_product(x.row(r).begin(), x.row(r).end(), y.row(c).begin(), 0.0F);
    };
  }
  if (node.op == "Gather" && node.integers.at("axis") == 0) {
    return [&](auto r, auto c) { return x.values.at(y.index(r) * x.width + c); };
  }
  if (node.op == "Gather") return [&](auto r, auto c) { return x(r, y.index(c)); };
  if (node.op == "Concat" && node.integers.at("axis") == 0) {
    return [&](auto r, auto c) { return r < x.rows ? x(r, c) : y(r - x.rows, c); };
  }
  if (node.op == "Concat") {
    return [&](auto r, auto c) { return c < x.width ? x(r, c) : y(r, c - x.width); };
  }
  if (node.op == "Slice") {
    return [&](auto r, auto c) { return x(r, y.index(0) + c * in[4].index(0)); };
  }
  if (node.op == "ReduceMax") return [&](auto r, auto) { return std::ranges::max(x.row(r)); };
  require(node.op == "ReduceMean", "the stand-in lacks the operation ", node.op);
  return [&](auto r, auto) {
    return std::accumulate(x.row(r).begin(), x.row(r).end(), 0.0F) / static_cast<float>(x.width);
  };
}

}  // namespace

std::size_t Tensor::bytes() const {
  return rows * width * with_type(type, [](auto element) { return sizeof element; });
}

void run_layer(const Node& node, const std::vector<Tensor>& inputs, const Tensor& output) {
  const std::vector<Matrix> matrices(inputs.begin(), inputs.end());
  const auto element = formula(node, matrices);
  emulator::require_device_memory(output.data, output.bytes());
  with_type(output.type, [&]<class T>(T) {
    auto* result = reinterpret_cast<T*>(output.data);
    for (std::int64_t r = 0; r < output.rows; ++r) {
      for (std::int64_t c = 0; c < output.width; ++c) *result++ = static_cast<T>(element(r, c));
    }
  });
}

}  // namespace trtstack::stand_in
