// What the device makes of its machine and its settings.
#include <sched.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "backends/cpu/cpu_device.h"
#include "cpp/cpu/rig.h"
#include "support/system_limits.h"

namespace trtstack::testing {
namespace {

namespace fs = std::filesystem;

// A folder that stands in for the root of the file system.
struct Root {
  Root() { write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"); }
  ~Root() { fs::remove_all(path); }

  void write(const fs::path& file, const char* text) const {
    fs::create_directories((path / file).parent_path());
    std::ofstream(path / file) << text;
  }

  fs::path path = fs::temp_directory_path() / ("trtstack-root-" + std::to_string(getpid()));
};

TEST_CASE("cgroup v2 limits apply from any ancestor") {
  const Root root;
  const int unlimited = usable_cores(root.path);
  root.write("proc/self/cgroup", "0::/pod/app\n");
  root.write("sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
  root.write("sys/fs/cgroup/pod/app/memory.max", "max\n");
  CHECK(usable_cores(root.path) == unlimited);
  CHECK(available_memory(root.path) == 8000 * 1024);

  root.write("sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
  CHECK(usable_cores(root.path) == std::min(unlimited, 2));
  root.write("sys/fs/cgroup/cpu.max", "20000 100000\n");
  CHECK(usable_cores(root.path) == 1);
  root.write("sys/fs/cgroup/pod/memory.max", "5000\n");
  root.write("sys/fs/cgroup/pod/memory.stat", "anon 1000\nfile 3000\n");
  CHECK(available_memory(root.path) == 4000);
}

TEST_CASE("cgroup v1 limits apply, also where a container sees only its own folder") {
  const Root root;
  const int unlimited = usable_cores(root.path);
  root.write("proc/self/cgroup", "4:memory:/docker/a\n3:cpuset:/\n2:cpu,cpuacct:/docker/a\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  CHECK(usable_cores(root.path) == unlimited);
  CHECK(available_memory(root.path) == 8000 * 1024);

  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  root.write("sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 6000\n");
  CHECK(usable_cores(root.path) == 1);
  CHECK(available_memory(root.path) == 0);
}

TEST_CASE("the default thread count follows the affinity mask") {
  cpu_set_t original;
  REQUIRE(sched_getaffinity(0, sizeof(original), &original) == 0);
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  REQUIRE(sched_setaffinity(0, sizeof(one), &one) == 0);
  CHECK(cpu::describe().threads == 1);
  REQUIRE(sched_setaffinity(0, sizeof(original), &original) == 0);
}

TEST_CASE("the environment chooses the kernels, and an unknown name is refused") {
  const KernelChoice portable("portable");
  CHECK(cpu::describe().kernels == "portable");
  const KernelChoice unknown("fastest");
  CHECK_THROWS_WITH_AS(cpu::open_device({}), doctest::Contains("'fastest'"), std::invalid_argument);
}

TEST_CASE("a bad thread count is refused") {
  for (const int threads : {0, -1, 1 << 20}) {
    CHECK_THROWS_WITH_AS(Rig{threads}, doctest::Contains("num_threads"), std::invalid_argument);
  }
}

TEST_CASE("values that are not float32 are refused") {
  Rig rig;
  SelectRowsOp op{rig.value(4), rig.logits(4)};
  op.input.dtype = DataType::kFloat16;
  rig.plan.operations = {{"select", op}};
  CHECK_THROWS_WITH_AS(rig.bind(), doctest::Contains("'select' has a value of float16"),
                       std::runtime_error);
}

TEST_CASE("memory is aligned, and counted until it is freed") {
  const auto device = cpu::open_device({.num_threads = 1});
  DeviceBuffer buffer = device->allocate(1000, "a test");
  CHECK(reinterpret_cast<std::uintptr_t>(buffer.get()) % kAlignment == 0);
  CHECK(device->memory_usage().cpu == 1000);
  buffer.reset();
  CHECK(device->memory_usage().cpu == 0);
}

}  // namespace
}  // namespace trtstack::testing
