// Attention within a whole text. Queries lie across the lanes, and keys and values are broadcast.
// So the softmax needs no reduction over lanes, any head size fits, and a query's bits depend on
// neither its tile nor the width of a vector.
#include "runtime/engine/operations/encoder_attention.h"

#include "backends/cpu/kernels/encoder_kernels.h"
#include "backends/cpu/kernels/simd.h"

namespace trtstack::cpu::TRTSTACK_SIMD {
namespace {

constexpr int kMaxHead = EncoderAttentionOp::kMaxHeadSize;
constexpr int kQueryVectors = 3;  // of a tile
constexpr int kChunkKeys = 96;    // whose scores stay in the L1 cache
constexpr float kLog2E = 1.44269504F;

int least(int a, int b) { return a < b ? a : b; }
int padded(int num_keys) {
  return (num_keys + HeadAttention::kKeyMultiple - 1) / HeadAttention::kKeyMultiple *
         HeadAttention::kKeyMultiple;
}

// Zeros follow the first `count`.
Floats load_some(const float* x, int count) {
  if (count >= kLanes) return load(x);
  const Floats values = load_first(x, count);
  Ints lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes < count ? values : Floats{};
}

void store_some(float* output, Floats values, int count) {
  count >= kLanes ? store(output, values) : store_first(output, values, count);
}

[[gnu::always_inline]] inline void transpose(Floats (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Floats next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[i] = evens(rows[2 * i], rows[2 * i + 1]);
      next[kLanes / 2 + i] = odds(rows[2 * i], rows[2 * i + 1]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

// Magnitudes are compared as integers, among which NaN is the largest.
Ints with_magnitude(Ints peak, Floats x) {
  const Ints magnitude = bits_of(x) & 0x7FFFFFFF;
  return peak > magnitude ? peak : magnitude;
}

// 2 ^ x for x < 127, and no less than 2 ^ -100. NaN for NaN. `series` gives it within half of 0.
template <class Series>
[[gnu::always_inline]] inline Floats power_of_two(Floats x, const Series& series) {
  x = larger(splat(-100), x);                     // every set's gives its second operand's NaN
  const Floats rounder = splat(0x1.8p23F + 127);  // leaves a biased exponent in the low bits
  const Floats biased = x + rounder;
  return series(x - (biased - rounder)) * from_bits(bits_of(biased) << 23);
}

// An arithmetic multiplies words of 32 bits, each of which holds kTerms terms of a sum. It packs
// the keys as [key, word of dimensions], and the values as [word of keys, dimension].
struct InFloats {
  using Sums = Floats;
  static constexpr int kTerms = 1;
  static constexpr float kWeightExponent = 0;

  static void add(Sums& sums, Floats a, Floats b) { sums = fma(a, b, sums); }
  static Floats total(Sums sums) { return sums; }
  static Floats word_of(const Floats* terms) { return terms[0]; }

  static Floats weight(Floats x) {
    return power_of_two(x, [](Floats r) {
      Floats series = fma(splat(1.535336188e-4F), r, splat(1.339887440e-3F));
      series = fma(series, r, splat(9.618437357e-3F));
      series = fma(series, r, splat(5.550332471e-2F));
      series = fma(series, r, splat(0.2402264791F));
      return fma(fma(series, r, splat(0.6931472029F)), r, splat(1));
    });
  }

  // Each of these returns what one unit of its result stands for.
  static Floats pack_queries(Floats* /*dimensions*/, int /*size*/) { return splat(1); }
  static float pack_keys(const HeadAttention& head, float* packed) {
    return copy(head, head.keys, packed);
  }
  static float pack_values(const HeadAttention& head, float* packed) {
    return copy(head, head.values, packed);
  }

  static float copy(const HeadAttention& head, const float* rows, float* packed) {
    const int size = head.head_size;
    for (int key = 0; key < padded(head.num_keys); ++key, packed += size) {
      for (int i = 0; i < size; i += kLanes) {
        const Floats x =
            key < head.num_keys ? load_some(rows + key * head.stride + i, size - i) : Floats{};
        store_some(packed + i, x, size - i);
      }
    }
    return 1;
  }
};

// Processors multiply these twice as fast. The peaks keep every sum within 32 bits.
struct InInt16 {
  using Sums = PairSums;
  static constexpr int kTerms = 2;
  static constexpr float kWeightExponent = 13;
  static constexpr float kKeyPeak = 4000;  // and a query's
  static constexpr float kValuePeak = 2700;
  static_assert(kMaxHead * kKeyPeak * kKeyPeak < 0x1p31F &&
                kChunkKeys * 0x1p13F * 1.01F * kValuePeak < 0x1p31F);

  static void add(Sums& sums, Floats a, Floats b) { add_pairs(sums, bits_of(a), bits_of(b)); }
  static Floats total(Sums sums) { return to_floats(lanes_of(sums)); }
  static Floats word_of(const Floats* terms) {
    return from_bits((round_to_ints(terms[0]) & 0xFFFF) | round_to_ints(terms[1]) << 16);
  }

  static Floats weight(Floats x) {  // within 1e-4 of itself
    return power_of_two(x, [](Floats r) {
      const Floats series = fma(splat(5.500893e-2F), r, splat(0.24221096F));
      return fma(fma(series, r, splat(0.69328293F)), r, splat(1));
    });
  }

  static Floats inverse_of(Floats unit) { return unit > 0x1p-100F ? 1.0F / unit : Floats{}; }

  static Floats pack_queries(Floats* dimensions, int size) {
    Ints peak{};
    for (int i = 0; i < size; ++i) peak = with_magnitude(peak, dimensions[i * kQueryVectors]);
    const Floats unit = from_bits(peak) * (1 / kKeyPeak);
    const Floats inverse = inverse_of(unit);
    for (int i = 0; i < size; i += 2) {
      const Floats pair[] = {dimensions[i * kQueryVectors] * inverse,
                             dimensions[(i + 1) * kQueryVectors] * inverse};
      dimensions[i / 2 * kQueryVectors] = word_of(pair);
    }
    return unit;
  }

  static float pack_keys(const HeadAttention& head, float* packed) {
    const int size = head.head_size;
    const float unit = peak_of(head, head.keys) / kKeyPeak;
    const Floats inverse = inverse_of(splat(unit));
    for (int key = 0; key < padded(head.num_keys); ++key, packed += size / 2) {
      const float* row = head.keys + least(key, head.num_keys - 1) * head.stride;
      for (int i = 0; i < size; i += 2 * kLanes) {
        const Floats a = load_some(row + i, size - i) * inverse;
        const Floats b =
            size - i > kLanes ? load_some(row + i + kLanes, size - i - kLanes) * inverse : a;
        const Floats pair[] = {evens(a, b), odds(a, b)};
        store_some(packed + i / 2, word_of(pair), (size - i) / 2);
      }
    }
    return unit;
  }

  static float pack_values(const HeadAttention& head, float* packed) {
    const int size = head.head_size;
    const float unit = peak_of(head, head.values) / kValuePeak;
    const Floats inverse = inverse_of(splat(unit));
    for (int key = 0; key < head.num_keys; key += 2, packed += size) {
      const float* first = head.values + key * head.stride;
      const float* second = key + 1 < head.num_keys ? first + head.stride : first;
      for (int i = 0; i < size; i += kLanes) {
        const Floats pair[] = {load_some(first + i, size - i) * inverse,
                               load_some(second + i, size - i) * inverse};
        store_some(packed + i, word_of(pair), size - i);
      }
    }
    return unit;
  }

  static float peak_of(const HeadAttention& head, const float* rows) {
    Ints peaks{};
    for (int key = 0; key < head.num_keys; ++key, rows += head.stride) {
      for (int i = 0; i < head.head_size; i += kLanes) {
        peaks = with_magnitude(peaks, load_some(rows + i, head.head_size - i));
      }
    }
    std::int32_t peak = 0;
    for (int i = 0; i < kLanes; ++i) peak = peaks[i] > peak ? peaks[i] : peak;
    return __builtin_bit_cast(float, peak);
  }
};

// A tile of queries, on its way through the keys. Its arrays are [row, kQueryVectors].
template <class Arithmetic, int Vectors>
class QueryTile {
 public:
  QueryTile(const HeadAttention& head, int first, float key_unit) : head_(head), first_(first) {
    for (int v = 0; v < Vectors; ++v) {
      load_queries(v);
      factors_[v] =
          Arithmetic::pack_queries(queries_ + v, head.head_size) * (key_unit * head.scale * kLog2E);
      maxima_[v] = splat(-0x1p126F);
      totals_[v] = Floats{};
    }
  }

  void take(const float* keys, const float* values, int first_key) {
    const std::ptrdiff_t size = head_.head_size;
    const int count = least(kChunkKeys, head_.num_keys - first_key);
    for (int key = 0; key < count; key += kRows) {
      multiply(keys + (first_key + key) * size / kTerms, size / kTerms, 1, queries_, size / kTerms,
               [&](int r, int v, Floats sum) { scores_[(key + r) * kQueryVectors + v] = sum; });
    }
    Floats kept[Vectors];
    weigh(count, kept);
    for (int i = 0; i < size; i += kRows) {
      multiply(values + first_key / kTerms * size + i, 1, size, scores_,
               (count + kTerms - 1) / kTerms, [&](int r, int v, Floats sum) {
                 Floats& output = outputs_[(i + r) * kQueryVectors + v];
                 output = first_key == 0 ? sum : fma(output, kept[v], sum);
               });
    }
  }

  void finish(float value_unit) const {
    const int size = head_.head_size;
    for (int v = 0; v < Vectors; ++v) {
      const Floats factor = value_unit / totals_[v];
      const int first = first_ + v * kLanes;
      for (int i = 0; i < size; i += kLanes) {
        Floats rows[kLanes];
#pragma GCC unroll 16
        for (int r = 0; r < kLanes; ++r) {
          rows[r] = outputs_[least(i + r, size - 1) * kQueryVectors + v] * factor;
        }
        transpose(rows);
#pragma GCC unroll 16
        for (int r = 0; r < kLanes; ++r) {
          if (first + r >= head_.num_queries) break;
          store_some(head_.output + (first + r) * head_.output_stride + i, rows[r], size - i);
        }
      }
    }
  }

 private:
  using Sums = Arithmetic::Sums;
  static constexpr int kTerms = Arithmetic::kTerms;
  static constexpr int kRows = kRegisters / 4 * sizeof(Floats) / sizeof(Sums);
  static_assert(HeadAttention::kKeyMultiple % kRows == 0 &&
                EncoderAttentionOp::kHeadMultiple % kRows == 0);

  // Lanes past the last query repeat it.
  void load_queries(int v) {
    for (int i = 0; i < head_.head_size; i += kLanes) {
      Floats rows[kLanes];
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) {
        const int query = least(first_ + v * kLanes + r, head_.num_queries - 1);
        rows[r] = load_some(head_.queries + query * head_.stride + i, head_.head_size - i);
      }
      transpose(rows);
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) queries_[(i + r) * kQueryVectors + v] = rows[r];
    }
  }

  // keep(r, v, the sum over the words w of x[r * row_stride + w * word_stride] * columns[w, v])
  template <class Keep>
  [[gnu::always_inline]] static void multiply(const float* x, std::ptrdiff_t row_stride,
                                              std::ptrdiff_t word_stride, const Floats* columns,
                                              std::ptrdiff_t num_words, const Keep& keep) {
    Sums sums[kRows * Vectors];
#pragma GCC unroll 24
    for (Sums& sum : sums) sum = Sums{};
    do {
#pragma GCC unroll 24
      for (int i = 0; i < kRows * Vectors; ++i) {
        const Ints word = Ints{} + load<std::int32_t>(x + i / Vectors * row_stride);
        Arithmetic::add(sums[i], from_bits(word), columns[i % Vectors]);
      }
      x += word_stride;
      columns += kQueryVectors;
    } while (--num_words > 0);
#pragma GCC unroll 24
    for (int i = 0; i < kRows * Vectors; ++i) {
      keep(i / Vectors, i % Vectors, Arithmetic::total(sums[i]));
    }
  }

  // Turns the scores into words of weights, and says how much is kept of the earlier keys' sums.
  void weigh(int count, Floats* kept) {
    Floats largest[Vectors], totals[Vectors], factors[Vectors];
    for (int v = 0; v < Vectors; ++v) largest[v] = maxima_[v];
    for (int key = 0; key < count; ++key) {
#pragma GCC unroll 3
      for (int v = 0; v < Vectors; ++v) {
        largest[v] = larger(largest[v], scores_[key * kQueryVectors + v]);
      }
    }
    for (int v = 0; v < Vectors; ++v) {
      factors[v] = factors_[v];
      kept[v] = InFloats::weight((maxima_[v] - largest[v]) * factors[v]);
      maxima_[v] = largest[v];
      totals[v] = totals_[v] * kept[v];
    }
    const auto weigh_word = [&](int key, int num_terms) __attribute__((always_inline)) {
#pragma GCC unroll 3
      for (int v = 0; v < Vectors; ++v) {
        Floats terms[kTerms] = {};
#pragma GCC unroll 2
        for (int t = 0; t < num_terms; ++t) {
          const Floats below = scores_[(key + t) * kQueryVectors + v] - largest[v];
          terms[t] = Arithmetic::weight(fma(below, factors[v], splat(Arithmetic::kWeightExponent)));
          totals[v] += terms[t];
        }
        scores_[key / kTerms * kQueryVectors + v] = Arithmetic::word_of(terms);
      }
    };
    int key = 0;
    for (; key + kTerms <= count; key += kTerms) weigh_word(key, kTerms);
    if (key < count) weigh_word(key, 1);
    for (int v = 0; v < Vectors; ++v) totals_[v] = totals[v];
  }

  const HeadAttention& head_;
  int first_;
  Floats factors_[Vectors];  // from a score to the exponent of 2
  Floats maxima_[Vectors];
  Floats totals_[Vectors];
  Floats queries_[kMaxHead * kQueryVectors];
  Floats outputs_[kMaxHead * kQueryVectors];
  Floats scores_[kChunkKeys * kQueryVectors];
};

template <class Arithmetic>
void attend_in(const HeadAttention head) {
  float* const keys = head.scratch;
  float* const values = keys + padded(head.num_keys) * head.head_size;
  const float key_unit = Arithmetic::pack_keys(head, keys);
  const float value_unit = Arithmetic::pack_values(head, values);
  const auto run = [&]<int Vectors>(int first) {
    QueryTile<Arithmetic, Vectors> tile(head, first, key_unit);
    for (int key = 0; key < head.num_keys; key += kChunkKeys) tile.take(keys, values, key);
    tile.finish(value_unit);
  };
  const RowTiles tiles = split_rows<kQueryVectors>((head.num_queries + kLanes - 1) / kLanes);
  for (int t = 0; t < tiles.count; ++t) {
    const int first = tiles.first_row(t) * kLanes;
    if (tiles.rows(t) == 1) run.template operator()<1>(first);
    if (tiles.rows(t) == 2) run.template operator()<2>(first);
    if (tiles.rows(t) == 3) run.template operator()<3>(first);
  }
}

void attend(const HeadAttention& head) {
  head.in_int16 ? attend_in<InInt16>(head) : attend_in<InFloats>(head);
}

}  // namespace

extern const EncoderKernels kEncoderKernels;
constinit const EncoderKernels kEncoderKernels{.attend = attend};

}  // namespace trtstack::cpu::TRTSTACK_SIMD
