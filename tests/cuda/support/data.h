// Seeded inputs, and ways to compare outputs. T is float, double, __half, __nv_bfloat16 or
// __nv_fp8_e4m3.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cmath>
#include <cstring>
#include <random>
#include <stdexcept>
#include <type_traits>
#include <vector>

namespace trtstack::cuda::test {

template <typename T>
double to_double(T value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return static_cast<double>(value);
  } else {
    return static_cast<float>(value);
  }
}

template <typename T>
std::vector<T> random_normal(std::size_t size, unsigned seed, float deviation = 1) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<T> values(size);
  for (T& value : values) value = static_cast<T>(normal(generator));
  return values;
}

// From `low` to `high`, both included.
template <typename Integer>
std::vector<Integer> random_integers(std::size_t size, unsigned seed, long long low,
                                     long long high) {
  std::mt19937 generator(seed);
  std::uniform_int_distribution<long long> uniform(low, high);
  std::vector<Integer> values(size);
  for (Integer& value : values) value = static_cast<Integer>(uniform(generator));
  return values;
}

// |actual - expected| / |expected|. A NaN anywhere gives NaN, which fails `error < bound`.
template <typename T, typename Reference>
double relative_error(const std::vector<T>& actual, const std::vector<Reference>& expected) {
  if (actual.size() != expected.size()) throw std::invalid_argument("the sizes differ");
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double reference = to_double(expected[i]);
    const double difference = to_double(actual[i]) - reference;
    error += difference * difference;
    norm += reference * reference;
  }
  return std::sqrt(error / norm);
}

template <typename T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() &&
         (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0);
}

}  // namespace trtstack::cuda::test
