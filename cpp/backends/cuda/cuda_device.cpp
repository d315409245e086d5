// The cuda target's Device: it binds each operation of the plan to our kernels.
#include <optional>

#include "backends/cuda/ceilings.h"
#include "backends/cuda/gpu_device.h"
#include "backends/cuda/kernel_binder.h"
#include "backends/loadable.h"

namespace trtstack::cuda {
namespace {

class CudaDevice final : public GpuDevice {
 public:
  explicit CudaDevice(const ExecutorConfig& config) : GpuDevice("cuda", config, Capture::kDirect) {}
  ~CudaDevice() override { drain(); }

  const std::byte* load_constants(std::span<const std::byte> constants) override {
    constants_ = allocate(constants.size(), "the weights (build with a smaller --qformat)");
    check(cudaMemcpyAsync(constants_.get(), constants.data(), constants.size(),
                          cudaMemcpyHostToDevice, step().stream),
          "uploading the weights");
    check(cudaStreamSynchronize(step().stream), "uploading the weights");
    return constants_.get();
  }

  std::vector<Kernel> bind(const Plan& plan, const StepLimits& limits,
                           const MemoryMap& memory) override {
    binder_.emplace(plan, limits, memory, step(), allocator());
    set_up_steps(plan, limits, memory, binder_->attention());
    return binder_->bind_all();
  }

  Ceilings begin_profiling() override {
    time_steps();
    return probe_ceilings(allocator(), step().stream);
  }

 private:
  std::size_t workspace_bytes_per_row(const Plan& plan) const override {
    return KernelBinder::workspace_bytes_per_row(plan);
  }

  DeviceBuffer constants_;
  std::optional<KernelBinder> binder_;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] OpenDevice trtstack_open_device;

void trtstack_open_device(const ExecutorConfig& config, std::unique_ptr<Device>& device) {
  device = std::make_unique<CudaDevice>(config);
}

}  // namespace trtstack::cuda
