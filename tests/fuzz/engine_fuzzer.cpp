// Writes an engine directory, opens it, and runs a prefill and a decode step on the CPU. An engine
// must be refused with an exception, or else run without a fault. An input is JSON:
//   config: config.json, but for its files' sizes      kernels: an index into the kernel sets
//   ranks: [{plan, data_size, fill, header_errors, missing_bytes}]
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "backends/cpu/cpu_device.h"
#include "backends/cpu/kernels/kernel_set.h"
#include "fenced_device.h"
#include "json_mutator.h"
#include "runtime/ranks/plan_runner.h"
#include "support/message.h"

namespace trtstack {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::size_t kDataOffset = 256;
constexpr std::size_t kMaxDataSize = std::size_t{1} << 20U;
constexpr std::size_t kMaxRanks = 4;
constexpr std::int32_t kMaxTokens = 18;  // just past the smallest block

struct Scratch {
  fs::path folder = fs::temp_directory_path() / message("trtstack-fuzz-", getpid());
  int inputs = 0;
  int runs = 0;

  Scratch() { fs::create_directory(folder); }
  ~Scratch() {
    fs::remove_all(folder);
    std::printf("%d of %d engines were accepted and ran\n", runs, inputs);
  }
};

// Opening does not hash the data, so kernels meet zeros, NaNs and any other bits.
std::string data_section(std::size_t size, std::uint32_t fill) {
  std::string data(size, fill % 3 == 0 ? '\0' : '\xff');
  if (fill % 3 != 2) return data;
  std::minstd_rand random(fill);
  std::string noise(1021, '\0');
  for (char& byte : noise) byte = static_cast<char>(random());
  for (std::size_t at = 0; at < size; at += noise.size()) noise.copy(&data[at], size - at);
  return data;
}

std::string rank_file(const Json& rank) {
  const std::string plan = rank.at("plan").dump();
  const auto data_size = std::min(rank.at("data_size").get<std::size_t>(), kMaxDataSize);
  std::array<std::uint64_t, 5> header = {1, kDataOffset, data_size, kDataOffset + data_size,
                                         plan.size()};
  for (std::size_t i = 0; i < header.size(); ++i) {
    header[i] += rank.at("header_errors").at(i).get<std::uint64_t>();
  }
  std::string file = "TRTSTACK";
  file.append(reinterpret_cast<const char*>(header.data()), sizeof header).resize(kDataOffset);
  file += data_section(data_size, rank.at("fill").get<std::uint32_t>()) + plan;
  file.resize(file.size() - std::min(file.size(), rank.at("missing_bytes").get<std::size_t>()));
  return file;
}

bool has_only_whole_numbers(const Json& rank) {
  const auto is_whole = [](const Json& value) { return value.is_number_unsigned(); };
  return is_whole(rank.at("data_size")) && is_whole(rank.at("fill")) &&
         is_whole(rank.at("missing_bytes")) &&
         std::all_of(rank.at("header_errors").begin(), rank.at("header_errors").end(), is_whole);
}

// False if the input describes no directory.
bool write_engine(Json input, const fs::path& folder) try {
  if (!input.at("kernels").is_number_unsigned() || input.at("ranks").size() > kMaxRanks) {
    return false;
  }
  const auto sets = cpu::supported_kernel_sets();
  const std::string kernels(sets[input["kernels"].get<std::size_t>() % sets.size()]->name);
  setenv("TRTSTACK_CPU_KERNELS", kernels.c_str(), 1);
  for (const auto& entry : fs::directory_iterator(folder)) fs::remove(entry);
  int index = 0;
  for (const Json& rank : input["ranks"]) {
    if (!has_only_whole_numbers(rank)) return false;
    const std::string name = message("rank", index++, ".engine");
    const std::string file = rank_file(rank);
    std::ofstream(folder / name, std::ios::binary) << file;
    input["config"]["files"][name] = {{"size", file.size()}, {"sha256", ""}};
  }
  std::ofstream(folder / "config.json") << input["config"];
  return true;
} catch (const Json::exception&) {
  return false;
}

// Null if it is refused, or is not for the CPU.
std::unique_ptr<Runner> open_fenced(const fs::path& folder) try {
  Engine engine = open_engine(folder);
  if (engine.plans.front().target != "cpu") return nullptr;
  const BuildLimits& built = engine.limits;
  const ExecutorConfig config{.kv_cache_config = {.max_tokens = 2 * kMaxTokens},
                              .max_batch_size = std::min(built.max_batch_size, 2),
                              .max_num_tokens = std::min(built.max_num_tokens, kMaxTokens),
                              .max_seq_len = std::min(built.max_seq_len, kMaxTokens + 1),
                              .num_threads = 1};
  std::vector<std::unique_ptr<Device>> devices;
  for (const Plan& plan : engine.plans) {
    devices.push_back(fence(cpu::open_device(config, plan.rank, plan.world_size)));
  }
  return std::make_unique<PlanRunner>(std::move(engine), std::move(devices), config);
} catch (const std::runtime_error&) {
  return nullptr;
} catch (const std::invalid_argument&) {
  return nullptr;
}

void run_step(Runner& runner, std::int32_t start, std::int32_t count) {
  const RunnerInfo& info = runner.info();
  Batch batch{.slices = {{.num_tokens = count, .start_position = start}},
              .output_rows = {count - 1},
              .returned_logits = {0}};
  for (std::int32_t i = 0; i < count; ++i) {
    batch.tokens.push_back(i % 2 == 0 ? info.vocab_size - 1 : i % info.vocab_size);
  }
  for (const KvPoolInfo& pool : info.kv_pools) {
    batch.block_tables.push_back({pool.num_blocks - 1, 0});
  }
  batch.samples.emplace_back();
  SampleSpec& drawn = batch.samples.emplace_back();
  drawn.temperature = 1;
  drawn.top_p = 0.5F;
  drawn.num_alternatives = std::min(3, info.vocab_size);
  runner.submit(batch);
  for (const SampledToken& sample : runner.collect().samples) {
    if (sample.token < 0 || sample.token >= info.vocab_size) std::abort();
  }
}

}  // namespace
}  // namespace trtstack

// An engine that wants much memory then meets the back end's own refusal.
extern "C" const char* __asan_default_options() {
  return "allocator_may_return_null=1:max_allocation_size_mb=64:malloc_context_size=0";
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace trtstack;
  static Scratch scratch;
  ++scratch.inputs;
  if (!write_engine(Json::parse(data, data + size, nullptr, false), scratch.folder)) return 0;
  const std::unique_ptr<Runner> runner = open_fenced(scratch.folder);
  if (!runner) return 0;
  const RunnerInfo& info = runner->info();
  const std::int32_t prompt = std::min(info.max_tokens, info.max_seq_len);
  run_step(*runner, 0, prompt);
  if (prompt < info.max_seq_len) run_step(*runner, prompt, 1);
  ++scratch.runs;
  keep_as_parent({data, size});
  return 0;
}
