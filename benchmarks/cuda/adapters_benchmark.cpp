// Times the adapters of one layer of Llama 3.1 8B: rank 16 on every matrix, in four launches.
#include <array>
#include <cstdio>
#include <utility>
#include <vector>

#include "adapters/adapters.h"
#include "random_fill.h"
#include "timing.h"

namespace trtstack::cuda::benchmark {
namespace {

using test::DeviceArray;

constexpr int kRank = 16;
constexpr int kLayers = 8;  // each has its own adapters, so that the L2 cache does not hold them
constexpr int kProjections = 4;

struct Projection {
  int n;
  int k;
  std::vector<PackedPart> parts;  // with no places yet
};

std::array<Projection, kProjections> projections() {
  const auto part = [](int first, int end, int step = 1, int parity = 0) {
    return PackedPart{.first_output = first, .end_output = end, .step = step, .parity = parity};
  };
  return {{{6144, 4096, {part(0, 4096), part(4096, 5120), part(5120, 6144)}},
           {4096, 4096, {part(0, 4096)}},
           {28672, 4096, {part(0, 28672, 2, 0), part(0, 28672, 2, 1)}},
           {4096, 14336, {part(0, 4096)}}}};
}

// The first bytes of an adapter for one layer. Its arrays follow, up to `bytes`.
struct Header {
  std::array<std::int64_t, kProjections> operations{};
  std::array<PackedPatch, kProjections> patches{};
  std::array<std::array<PackedPart, 3>, kProjections> parts{};
  std::int64_t bytes = 4 * kAdapterAlignment;
};
static_assert(sizeof(Header) <= 4 * kAdapterAlignment);

Header make_header() {
  Header header;
  const auto take = [&](std::int64_t elements) {
    return std::exchange(header.bytes, header.bytes + 2 * elements);
  };
  for (std::int64_t i = 0; const Projection& projection : projections()) {
    PackedPatch& patch = header.patches.at(i);
    header.operations.at(i) = offsetof(Header, patches) + i * sizeof(patch);
    patch.parts = offsetof(Header, parts) + i * sizeof(header.parts[0]);
    patch.scale = 1e-3F;
    for (PackedPart part : projection.parts) {
      part.first_rank = std::exchange(patch.num_ranks, patch.num_ranks + kRank);
      part.num_ranks = kRank;
      part.b = take(std::int64_t{kRank} * (part.end_output - part.first_output) / part.step);
      header.parts.at(i).at(patch.num_parts++) = part;
    }
    patch.a = take(std::int64_t{patch.num_ranks} * projection.k);
    ++i;
  }
  return header;
}

double microseconds(int adapters, int tokens_each) {
  const Header header = make_header();
  const int rows = adapters * tokens_each;
  DeviceArray<std::uint8_t> pool(header.bytes * adapters * kLayers);
  fill_random<__nv_bfloat16>(pool, 1);
  std::vector<AdapterPlace> places;
  for (int i = 0; i < adapters * kLayers; ++i) {
    check(
        cudaMemcpy(pool.data() + i * header.bytes, &header, sizeof(header), cudaMemcpyHostToDevice),
        "writing an adapter");
    places.insert(places.end(), tokens_each,
                  static_cast<AdapterPlace>(i * header.bytes / kAdapterAlignment));
  }
  const DeviceArray device_places(places);
  DeviceArray<std::uint8_t> input(std::size_t{2} * std::max(rows, 128) * 14336);
  DeviceArray<std::uint8_t> output(std::size_t{2} * std::max(rows, 128) * 28672);
  fill_random<__nv_bfloat16>(input, 1);
  fill_random<__nv_bfloat16>(output, 1);
  return microseconds_per_call(kLayers, [&](cudaStream_t stream, int layer) {
    for (int operation = 0; const Projection& projection : projections()) {
      launch_adapters({.type = HalfType::kBFloat16,
                       .rows = rows,
                       .n = projection.n,
                       .k = projection.k,
                       .pool = reinterpret_cast<const std::byte*>(pool.data()),
                       .places = device_places.data() + layer * rows,
                       .operation = operation++,
                       .input = input.data(),
                       .output = output.data()},
                      stream);
    }
  });
}

void run(bool full) {
  if (full) {
    for (const auto& [adapters, tokens] :
         {std::pair{1, 1}, {1, 64}, {16, 1}, {64, 1}, {1, 2048}, {16, 512}}) {
      std::printf("%3d adapters x %4d tokens: %8.1f us\n", adapters, tokens,
                  microseconds(adapters, tokens));
    }
  }
  // To keep 80% of its throughput, a layer may take a quarter longer than its 16-bit weights do.
  double weight_bytes = 0;
  for (const Projection& each : projections()) weight_bytes += 2.0 * each.n * each.k;
  const double per_byte = 1e6 / peak_bytes_per_second();
  report_goal("adapters, a layer's decode of 16 with 16", microseconds(16, 1),
              16 * per_byte * static_cast<double>(make_header().bytes), per_byte * weight_bytes / 4,
              "us");
}

}  // namespace
}  // namespace trtstack::cuda::benchmark

int main(int count, char** arguments) {
  namespace benchmark = trtstack::cuda::benchmark;
  return benchmark::run_with_options(count, arguments, benchmark::run);
}
