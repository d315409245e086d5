"""Makes a tensorrt engine's plan: writes the ONNX, has TensorRT compile it, and stores that."""

import dataclasses
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtstack_builder.errors import Notify, Progress
from trtstack_builder.options import BuildOptions, flags_of
from trtstack_builder.targets.arena import align
from trtstack_builder.targets.engine_file import EngineFile, Json, constant_of
from trtstack_builder.targets.plan import kv_group_of
from trtstack_builder.targets.tensorrt.compiler import compile_onnx
from trtstack_builder.targets.tensorrt.interface import Interface
from trtstack_builder.targets.tensorrt.lowering import write_onnx
from trtstack_builder.targets.tensorrt.target import TensorRtTarget
from trtstack_builder.targets.weights import WeightWriter

ONNX_FILES = (_MODEL_FILE := "rank0.onnx", _DATA_FILE := "rank0.onnx.data")


@dataclass(frozen=True)
class TensorRtBuild:
    target: TensorRtTarget
    interface: Interface
    model: str  # as the user named it
    options: BuildOptions
    tuning_flags: tuple[str, ...]
    progress: Progress
    notify: Notify

    def lower(self, graph: ir.Graph, writer: WeightWriter, file: EngineFile, staging: Path) -> Json:
        """Returns the plan. With --keep-onnx, leaves ONNX_FILES in `staging`."""
        with tempfile.TemporaryDirectory(dir=staging) as scratch:
            folder = staging if self.options.keep_onnx else Path(scratch)
            with (folder / _DATA_FILE).open("wb") as data:
                weights = writer.write(graph, _ExternalData(data))
            model, serialized = folder / _MODEL_FILE, Path(scratch) / "serialized"
            logits_width = write_onnx(graph, weights, self.interface, model, _DATA_FILE)
            version = compile_onnx(
                self.target, self.interface, model, serialized, self.progress, self.notify
            )
            constant = file.add(np.memmap(serialized, np.uint8, "r"))
        dims = self.interface.dims
        return {
            "target": self.target.name,
            "vocab_size": dims.vocab_size,
            "logits_width": logits_width,
            "arena_bytes_per_row": 0,
            "kv_groups": [kv_group_of(dims, self.interface.precision)],
            "weights": weights,
            "tensorrt": {"serialized": constant, "version": version} | self._description(),
        }

    def _description(self) -> Json:
        interface = self.interface
        fixed_limits = ("max_batch_size", "max_num_tokens", "max_seq_len")
        return {
            "flavour": self.target.flavour,
            "sm": self.target.sm,
            "rebuild_command": self._rebuild_command(),
            "dtype": interface.precision.values,
            "num_heads": interface.dims.num_heads,
            **{name: interface.limits[name] for name in fixed_limits},
            "max_kv_blocks": interface.max_kv_blocks,
            "profiles": interface.profiles(),
        }

    def _rebuild_command(self) -> str:
        """For the GPU of whichever machine runs it. The engine's reader adds the folder."""
        flags = flags_of(dataclasses.replace(self.options, gpu_arch=None))
        return shlex.join(["trtstack", "build", self.model, *flags, *self.tuning_flags])


class _ExternalData:
    """ONNX's file of weights, which has no limit of 2 GB as the model's own has."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def add(self, array: NDArray[Any]) -> Json:
        offset = self._file.seek(align(self._file.tell()))
        self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return constant_of(array, offset)
