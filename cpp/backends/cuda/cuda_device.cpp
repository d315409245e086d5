// The cuda target's Device: it binds each operation of the plan to our kernels.
#include <algorithm>
#include <optional>

#include "backends/cuda/adapter_uploader.h"
#include "backends/cuda/card.h"
#include "backends/cuda/ceilings.h"
#include "backends/cuda/gpu_device.h"
#include "backends/cuda/kernel_binder.h"
#include "backends/gpu_backend.h"
#include "support/mapped_file.h"

namespace trtstack::cuda {
namespace {

// Of the weights, at a time: the host then never holds more.
constexpr std::size_t kUploadBytes = std::size_t{32} << 20U;

class CudaDevice final : public GpuDevice {
 public:
  explicit CudaDevice(const ExecutorConfig& config) : GpuDevice("cuda", config, Capture::kDirect) {}
  ~CudaDevice() override { drain(); }

  const std::byte* load_constants(std::span<const std::byte> constants) override {
    constants_ = allocate(constants.size(), "the weights (build with a smaller --qformat)");
    for (std::size_t done = 0; done < constants.size(); done += kUploadBytes) {
      const auto piece = constants.subspan(done, std::min(kUploadBytes, constants.size() - done));
      write_memory(constants_.get() + done, piece);
      release_mapped_pages(piece);
    }
    return constants_.get();
  }

  std::vector<Kernel> bind(const Plan& plan, const StepLimits& limits,
                           const MemoryMap& memory) override {
    binder_.emplace(plan, limits, memory, step(), allocator());
    set_up_steps(plan, limits, memory, binder_->attention());
    set_up_speculation(limits, binder_->attention());
    return binder_->bind_all();
  }

  std::optional<AdapterFormat> adapter_format() const override {
    return binder_ ? std::optional(adapter_format_for(binder_->type())) : std::nullopt;
  }
  void prepare_for_adapters() override {
    check(cudaSetDevice(card()), "choosing the device");
    check(cudaStreamSynchronize(step().stream), "finishing a step");  // and its collectives
    if (binder_) binder_->allocate_for_adapters();
    uploader_ = std::make_unique<AdapterUploader>(allocator());
  }
  void write_adapter(std::byte* destination, std::span<const std::byte> source) override {
    uploader_->write(destination, source);
  }

  Ceilings begin_profiling() override {
    time_steps();
    return probe_ceilings(allocator(), step().stream);
  }

  Tunable* tunable() override { return &candidates(); }
  Processor processor() const override { return describe_current_card(); }
  void write_memory(std::byte* destination, std::span<const std::byte> source) override {
    copy(destination, source.data(), source.size(), cudaMemcpyHostToDevice);
  }
  void read_memory(const std::byte* source, std::span<std::byte> destination) override {
    copy(destination.data(), source, destination.size(), cudaMemcpyDeviceToHost);
  }

 private:
  void copy(std::byte* to, const std::byte* from, std::size_t bytes, cudaMemcpyKind kind) const {
    if (bytes == 0) return;
    check(cudaMemcpyAsync(to, from, bytes, kind, step().stream), "copying memory");
    check(cudaStreamSynchronize(step().stream), "copying memory");
  }

  std::size_t workspace_bytes_per_row(const Plan& plan) const override {
    return KernelBinder::workspace_bytes_per_row(plan);
  }

  DeviceBuffer constants_;
  std::optional<KernelBinder> binder_;
  std::unique_ptr<AdapterUploader> uploader_;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] OpenDevice trtstack_open_device;

void trtstack_open_device(const ExecutorConfig& config, std::unique_ptr<Device>& device) {
  device = std::make_unique<CudaDevice>(config);
}

}  // namespace trtstack::cuda
