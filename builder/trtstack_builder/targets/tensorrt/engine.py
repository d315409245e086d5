"""Makes a tensorrt engine's plans: writes the ONNX, has TensorRT compile it, and stores that."""

import dataclasses
import shlex
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtstack_builder.engine.engine_file import EngineFile, Json
from trtstack_builder.errors import Notify, Progress
from trtstack_builder.options import BuildOptions, flags_of
from trtstack_builder.passes.shard import Rank
from trtstack_builder.pipeline.prepare import PreparedBuild
from trtstack_builder.targets.plan import kv_groups_of
from trtstack_builder.targets.tensorrt.compiler import compile_onnx
from trtstack_builder.targets.tensorrt.external_data import ExternalData
from trtstack_builder.targets.tensorrt.interface import Interface
from trtstack_builder.targets.tensorrt.lowering import write_onnx
from trtstack_builder.targets.tensorrt.target import TensorRtTarget
from trtstack_builder.targets.weights import WeightWriter

_MODEL, _DATA = "rank{}.onnx", "rank{}.onnx.data"


def onnx_file_names(options: BuildOptions) -> list[str]:
    """Those that stay in the engine's folder."""
    ranks = range(options.tp_size if options.keep_onnx else 0)
    return [name.format(rank) for rank in ranks for name in (_MODEL, _DATA)]


@dataclass(frozen=True)
class TensorRtBuild:
    build: PreparedBuild
    target: TensorRtTarget
    tuning_flags: Sequence[str]
    progress: Progress
    notify: Notify

    def lower(
        self, writer: WeightWriter, staging: Path, ranks: list[Rank], files: list[EngineFile]
    ) -> list[Json]:
        """Returns each rank's plan. With --keep-onnx, leaves the ONNX files in `staging`."""
        with tempfile.TemporaryDirectory(dir=staging) as scratch:
            folder = staging if self.build.options.keep_onnx else Path(scratch)
            with ExitStack() as stack:
                data = []
                for index, rank in enumerate(ranks):
                    file = stack.enter_context((folder / _DATA.format(index)).open("wb"))
                    data.append(ExternalData(file, rank.graph))
                weights = writer.write(self.build.graph, ranks, data)
            return [
                self._compile(index, rank, weights[index], folder, Path(scratch), files[index])
                for index, rank in enumerate(ranks)
            ]

    def _compile(
        self, index: int, rank: Rank, weights: Json, folder: Path, scratch: Path, file: EngineFile
    ) -> Json:
        precision, limits = self.build.precision, self.build.limits
        groups, slots = kv_groups_of(rank.graph, precision)
        has_long_rope = rank.dims.max_short_length is not None
        interface = Interface(groups, slots, precision, limits, has_long_rope)
        model, serialized = folder / _MODEL.format(index), scratch / f"serialized{index}"
        logits_width = write_onnx(rank.graph, weights, interface, model, _DATA.format(index))
        version = compile_onnx(
            self.target, interface, model, serialized, self.progress, self.notify
        )
        fixed_limits = ("max_batch_size", "max_num_tokens", "max_seq_len")
        return {
            "vocab_size": rank.dims.vocab_size,
            "logits_width": logits_width,
            "arena_bytes_per_row": 0,
            "kv_groups": groups,
            "weights": weights,
            "tensorrt": {
                "serialized": file.add(np.memmap(serialized, np.uint8, "r")),
                "version": version,
                "flavour": self.target.flavour,
                "sm": self.target.sm,
                "rebuild_command": self._rebuild_command(),
                "dtype": precision.values,
                "num_heads": rank.dims.num_heads,
                **{name: limits[name] for name in fixed_limits},
                "max_kv_blocks": interface.max_kv_blocks,
                "profiles": interface.profiles(),
            },
        }

    def _rebuild_command(self) -> str:
        """For the GPU of whichever machine runs it. The engine's reader adds the folder."""
        flags = flags_of(dataclasses.replace(self.build.options, gpu_arch=None))
        return shlex.join(
            ["trtstack", "build", self.build.source.model, *flags, *self.tuning_flags]
        )
