"""The tensorrt target's choices: which TensorRT, for which card, and how each weight is stored."""

import dataclasses
import re

from trtstack_builder.errors import BuildError
from trtstack_builder.models.network import Dimensions
from trtstack_builder.options import BuildOptions
from trtstack_builder.quantize.formats import BLOCK_QFORMATS, MatrixFormat, Role
from trtstack_builder.quantize.weight import ElementType, PackedWeight, QuantizedWeight
from trtstack_builder.targets.cuda.target import CudaTarget
from trtstack_builder.targets.tensorrt import packing
from trtstack_machine import gpu, tensorrt_install
from trtstack_machine.tensorrt_install import RTX

_RTX_ARCHITECTURES = (80, 86, 89, 120, 121)  # it also has sm_75, which our kernels lack


class TensorRtTarget(CudaTarget):
    """Its plugins are the cuda target's kernels, so it has that target's shapes and formats."""

    name = "tensorrt"

    def __init__(self, options: BuildOptions, dims: Dimensions) -> None:
        if dims.latent or dims.recurrent:
            what = "latent attention" if dims.latent else "recurrent layers"
            raise BuildError(f"the tensorrt target has no {what}: build with --target cuda")
        if options.qformat in BLOCK_QFORMATS and (options.qformat != "nvfp4" or dims.num_experts):
            what = "experts" if options.qformat == "nvfp4" else "weights"
            raise BuildError(
                f"{options.qformat} {what} are not supported on the tensorrt target: "
                "use --target cuda"
            )
        super().__init__(options, dims)
        flavours = tensorrt_install.installed_flavours()
        if not flavours:
            raise BuildError(tensorrt_install.NO_TENSORRT)
        self.builds_offline = options.gpu_arch is not None
        if options.gpu_arch is None:
            self.flavour, self.sm = flavours[0], _local_sm()
        elif RTX in flavours:
            self.flavour, self.sm = RTX, _named_sm(options.gpu_arch)
        else:
            raise BuildError(
                "--gpu-arch needs `pip install tensorrt-rtx-cu13`: full TensorRT builds only for "
                "the GPU that it runs on"
            )
        if options.qformat == "nvfp4" and self.sm < packing.FIRST_SM_WITH_FP4:
            raise BuildError(
                f"nvfp4 weights are not supported on the tensorrt target for sm_{self.sm}, which "
                "has no FP4 tensor cores: use --target cuda"
            )

    def choose_format(self, dtype: ElementType, role: Role, columns: int) -> MatrixFormat:
        chosen = super().choose_format(dtype, role, columns)
        if chosen.element == "nvfp4":
            return dataclasses.replace(chosen, activations="float4_blocks")
        native = role != "expert" and chosen.group_size in packing.INT4_BLOCK_SIZES
        return dataclasses.replace(chosen, positive_scales=native)

    def adopt(self, weight: QuantizedWeight, dtype: str, role: Role = "linear") -> QuantizedWeight:
        if weight.element == "nvfp4":
            return dataclasses.replace(weight, activations="float4_blocks", activation_scale=None)
        if weight.activations == "int8_static" and packing.tensorrt_can_dequantize(weight, self.sm):
            return weight
        return super().adopt(weight, dtype, role)

    def pack(self, weight: QuantizedWeight, dtype: str, role: Role = "linear") -> PackedWeight:
        if weight.element == "nvfp4":
            return packing.pack_nvfp4(weight)
        if role != "expert" and packing.tensorrt_can_dequantize(weight, self.sm):
            return packing.pack_for_dequantize(weight, dtype)
        return super().pack(weight, dtype)


def _named_sm(name: str) -> int:
    match = re.fullmatch(r"(?:sm_?)?([0-9]{2,3})", name)
    if match is None or int(match[1]) not in _RTX_ARCHITECTURES:
        supported = ", ".join(f"sm_{sm}" for sm in _RTX_ARCHITECTURES)
        raise BuildError(f"--gpu-arch {name} is not supported (supported: {supported})")
    return int(match[1])


def _local_sm() -> int:
    """TensorRT builds for the first visible GPU."""
    probe = gpu.probe_gpus()
    first = dataclasses.replace(probe, gpus=probe.gpus[:1])
    if first.usable_gpu is None:
        raise BuildError(
            f"TensorRT builds for this machine's GPU, but {first.why_no_gpu}: with tensorrt-rtx "
            "installed, name the card instead, as in --gpu-arch sm_89"
        )
    return first.usable_gpu.sm
