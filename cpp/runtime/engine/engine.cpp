#include "runtime/engine/engine.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "runtime/engine/json_fields.h"
#include "runtime/engine/plan_check.h"
#include "runtime/engine/plan_reader.h"
#include "runtime/engine/text_hashes.h"

namespace trtstack {
namespace {

constexpr std::string_view kFormatName = "trtstack-engine";
constexpr std::string_view kMagic = "TRTSTACK";
constexpr const char* kTextFiles[] = {"tokenizer.json", "tokenizer_config.json",
                                      "chat_template.jinja"};
constexpr std::int32_t kMinTokensPerBlock = 16;
constexpr std::int32_t kMaxTokensPerBlock = 256;

struct FileHeader {
  char magic[8];
  std::uint32_t format_version;
  std::uint32_t zero;
  std::uint64_t data_offset;
  std::uint64_t data_size;
  std::uint64_t plan_offset;
  std::uint64_t plan_size;
};
static_assert(sizeof(FileHeader) == 48 && std::endian::native == std::endian::little);

struct ListedFile {
  std::string name;
  std::size_t size = 0;
  std::string sha256;

  bool operator==(const ListedFile&) const = default;
};

struct EngineConfig {
  BuildLimits limits;
  std::vector<ListedFile> rank_files;
  std::vector<ListedFile> text_files;
  std::string architecture;
  bool is_of_first_release = false;
};

// A user may have meant it.
struct TextChanged : std::runtime_error {
  TextChanged()
      : std::runtime_error("it is damaged or edited, and does not have the hash in config.json") {}
};

void check_format_version(std::uint32_t version) {
  require(version >= 1 && version <= kEngineFormatVersion, "it has format version ", version,
          " and this release reads up to ", kEngineFormatVersion, "; a newer trtstack may open it");
}

std::int32_t get_limit(const Json& object, const std::string& key) {
  const auto limit = get<std::int32_t>(object, key);
  require(limit > 0, "'", key, "' must be at least 1");
  return limit;
}

std::vector<ListedFile> read_rank_files(const Json& json) {
  const Json* mapping = find_field(field(json, "pretrained_config"), "mapping");
  const std::int32_t world_size = mapping != nullptr ? get_limit(*mapping, "world_size") : 1;
  std::vector<ListedFile> files;
  for (std::int32_t rank = 0; rank < world_size; ++rank) {
    const std::string name = message("rank", rank, ".engine");
    const Json& entry = field(field(json, "files"), name);
    files.push_back({name, get<std::size_t>(entry, "size"), get<std::string>(entry, "sha256")});
  }
  return files;
}

std::vector<ListedFile> read_text_files(const Json& json, std::span<const ListedFile> rank_files) {
  std::vector<ListedFile> files;
  for (const auto& item : field(json, "files").items()) {
    const std::string& name = item.key();
    if (std::ranges::count(rank_files, name, &ListedFile::name) > 0 ||
        get_optional<bool>(item.value(), "optional").value_or(false)) {
      continue;
    }
    require(name.find('/') == std::string::npos, "it lists ", name,
            ", which is outside the engine");
    files.push_back({.name = name, .sha256 = get<std::string>(item.value(), "sha256")});
  }
  return files;
}

GivenLimits read_given_limits(const Json& json) {
  const Json* given = find_field(json, "given_limits");
  if (given == nullptr) return {};
  return {.max_seq_len = get<bool>(*given, "max_seq_len"),
          .max_batch_size = get<bool>(*given, "max_batch_size"),
          .max_num_tokens = get<bool>(*given, "max_num_tokens")};
}

EngineConfig read_config(const MappedFile& file) {
  const Json json = parse_json(file.bytes());
  require(get_optional<std::string>(json, "format") == kFormatName,
          "it does not describe a trtstack engine");
  check_format_version(get<std::uint32_t>(json, "format_version"));
  const Json& build = field(json, "build_config");
  const BuildLimits limits{
      .max_positions = get_limit(field(json, "pretrained_config"), "max_position_embeddings"),
      .max_seq_len = get_limit(build, "max_seq_len"),
      .max_batch_size = get_limit(build, "max_batch_size"),
      .max_num_tokens = get_limit(build, "max_num_tokens"),
      .tokens_per_block = get_limit(build, "tokens_per_block"),
      .given = read_given_limits(json)};
  const std::int32_t block = limits.tokens_per_block;
  require(block >= kMinTokensPerBlock && block <= kMaxTokensPerBlock &&
              std::has_single_bit(static_cast<std::uint32_t>(block)),
          "'tokens_per_block' must be a power of two from ", kMinTokensPerBlock, " to ",
          kMaxTokensPerBlock);
  const std::vector<ListedFile> rank_files = read_rank_files(json);
  const auto own_hash = get_optional<std::string>(json, "config_sha256");
  if (own_hash && !config_has_sha256(file, *own_hash)) throw TextChanged();
  return {limits, rank_files, read_text_files(json, rank_files),
          get_optional<std::string>(field(json, "pretrained_config"), "architecture").value_or(""),
          find_field(json, "sampling_defaults") == nullptr};
}

std::span<const std::byte> section(std::span<const std::byte> file, std::string_view name,
                                   std::size_t offset, std::size_t size) {
  require(offset <= file.size() && size <= file.size() - offset, "its ", name,
          " lies outside the file");
  return file.subspan(offset, size);
}

void check_position_tables(const Plan& plan, const BuildLimits& limits) {
  for (const Operation& operation : plan.operations) {
    const auto* op = std::get_if<EmbeddingOp>(&operation.op);
    if (op != nullptr && op->position_table && op->position_table->rows < limits.max_positions) {
      throw std::runtime_error(message("it has ", op->position_table->rows,
                                       " positions, and config.json says ", limits.max_positions));
    }
  }
}

// Kernels index a row with it.
void check_permutation(const Weight& weight, std::span<const std::byte> constants) {
  if (!weight.permutation) return;
  const std::span order(
      reinterpret_cast<const std::uint32_t*>(&constants[weight.permutation->offset]),
      weight.columns);
  require(std::ranges::max(order) < order.size(), "the permutation of weight '", weight.name,
          "' names a missing column");
}

void add_rank(Engine& engine, MappedFile file, const ListedFile& listed, std::int32_t world_size) {
  const auto bytes = file.bytes();
  require(bytes.size() == listed.size, "it has ", bytes.size(), " bytes, and config.json says ",
          listed.size);
  FileHeader header{};
  std::memcpy(&header, section(bytes, "header", 0, sizeof header).data(), sizeof header);
  require(std::string_view(header.magic, sizeof header.magic) == kMagic,
          "it is not a trtstack engine file");
  check_format_version(header.format_version);
  require(header.data_offset % kAlignment == 0, "its data section is not aligned");
  const auto constants = section(bytes, "data section", header.data_offset, header.data_size);
  Plan plan =
      read_plan(section(bytes, "plan", header.plan_offset, header.plan_size), constants.size());
  check_position_tables(plan, engine.limits);
  const auto check_weight = [&](const Weight& weight, FieldUse /*use*/) {
    check_permutation(weight, constants);
  };
  for_each_field<Weight>(plan.operations, check_weight);
  if (plan.vision != nullptr) for_each_field<Weight>(plan.vision->operations, check_weight);
  engine.plans.push_back(std::move(plan));
  check_next_rank(engine.plans, world_size);
  engine.files.push_back({std::move(file), constants, listed.sha256});
}

template <class Read>
auto read_file(const std::filesystem::path& path, const Read& read) {
  try {
    return read(MappedFile(path));
  } catch (const TextChanged& error) {
    throw std::runtime_error(message(
        "cannot use ", path.string(), ": ", error.what(), ". To keep an edit, run `trtstack seal ",
        path.parent_path().string(), "`, or else delete it and run `trtstack build` again."));
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(message("cannot use ", path.string(), ": ", error.what(),
                                     ". Make an engine with `trtstack build MODEL -o DIR`."));
  }
}

}  // namespace

Engine open_engine(const std::filesystem::path& directory) {
  const auto config_path = directory / "config.json";
  const EngineConfig config = read_file(config_path, read_config);
  const auto world_size = static_cast<std::int32_t>(config.rank_files.size());
  Engine engine{.limits = config.limits,
                .directory = directory,
                .architecture = config.architecture,
                .is_of_first_release = config.is_of_first_release};
  for (const ListedFile& listed : config.rank_files) {
    read_file(directory / listed.name,
              [&](MappedFile file) { add_rank(engine, std::move(file), listed, world_size); });
    engine.files.back().path = directory / listed.name;
  }
  for (const ListedFile& listed : config.text_files) {
    read_file(directory / listed.name, [&](const MappedFile& file) {
      if (!text_has_sha256(file, listed.sha256)) throw TextChanged();
    });
  }
  for (const char* name : kTextFiles) {
    if (std::error_code absent;
        std::ranges::count(config.text_files, std::string_view(name), &ListedFile::name) == 0 &&
        std::filesystem::exists(directory / name, absent)) {
      engine.unlisted_text_files.emplace_back(name);
    }
  }
  // A build may have swapped the directory, and files of one size need not be of one engine.
  require(read_file(config_path, read_config).rank_files == config.rank_files, directory.string(),
          " was replaced while it was being opened; open it again");
  for (Plan& plan : engine.plans) {
    if (plan.tensorrt) plan.tensorrt->rebuild_command += message(" -o ", directory);
  }
  return engine;
}

}  // namespace trtstack
