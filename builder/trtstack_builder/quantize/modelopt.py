"""Runs calibration text through the checkpoint under NVIDIA's ModelOpt. Only this needs torch."""

import io
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from trtstack_builder.errors import BuildError, Progress
from trtstack_builder.options import BuildOptions
from trtstack_builder.outline import Matrix, Outline
from trtstack_builder.parameter import Floats
from trtstack_builder.quantize.calibration import Calibration, Inputs, fp8_scale

_E4M3 = {"num_bits": (4, 3), "axis": None}
# AWQ's search runs every layer once for each candidate, and picks just one number for each layer.
_SEARCH_WINDOWS, _SEARCH_LENGTH = 4, 128


def calibrate(
    outline: Outline,
    options: BuildOptions,
    windows: Sequence[Sequence[int]],
    batch_size: int,
    folder: Path,
    progress: Progress,
) -> Calibration:
    """`windows` of tokens have one length. The result refers to files that it puts in `folder`."""
    matrices = outline.calibrated_matrices
    files = {matrix: folder / f"{matrix.name}.npy" for matrix in matrices}
    stdout = sys.stdout

    def report(stage: str, done: int, total: int) -> None:
        with redirect_stdout(stdout):  # the caller's own prints are not silenced
            progress(stage, done, total)

    with _quietly(), torch.no_grad():
        import modelopt.torch.quantization as mtq  # warns as it is imported

        try:
            model = _load(outline)
            feeder = _Feeder(torch.tensor(windows), batch_size, files, report)
            mtq.quantize(model, _modelopt_config(options, matrices), feeder)
        except torch.OutOfMemoryError:
            raise BuildError(
                "calibration ran out of GPU memory: lower --calib-batch-size, or set "
                "CUDA_VISIBLE_DEVICES= to calibrate on the CPU"
            ) from None
    inputs = {m.name: _inputs_of(model, m, files[m], options.qformat) for m in matrices}
    inputs |= {m.name: inputs[m.router] for m in outline.matrices if m.router}
    return Calibration(inputs, _kv_scales(model) if options.kv_cache_dtype == "fp8" else {})


@contextmanager
def _quietly() -> Iterator[None]:
    """ModelOpt prints to stdout, which is for a command's result."""
    logging: Any = transformers.logging
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(), ExitStack() as stack:
        warnings.simplefilter("ignore")
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def _load(outline: Outline) -> Any:
    on_gpu = torch.cuda.is_available()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        outline.source.folder,
        config=transformers.AutoConfig.from_pretrained(
            outline.source.config_path, trust_remote_code=False
        ),
        dtype="auto" if on_gpu else torch.float32,
        trust_remote_code=False,
        use_safetensors=True,
    )
    if hasattr(model.base_model, "language_model"):  # leaves the text model, under our names
        model.model = model.model.language_model
    return model.to("cuda" if on_gpu else "cpu").eval()


def _modelopt_config(options: BuildOptions, matrices: Sequence[Matrix]) -> dict[str, Any]:
    algorithm: Any = "max"
    quantizers: dict[str, Any] = {"*input_quantizer": _E4M3}
    if options.qformat == "int4_awq":
        algorithm = {"method": "awq_lite", "alpha_step": 0.125}
        group_size = min(matrix.format.group_size or matrix.columns for matrix in matrices)
        blocks = {-1: group_size, "type": "static"}
        quantizers = {"*weight_quantizer": {"num_bits": 4, "block_sizes": blocks}}
    elif options.qformat == "int8_sq":
        algorithm = {"method": "smoothquant", "alpha": 0.5}
        quantizers = {
            "*weight_quantizer": {"num_bits": 8, "axis": 0},
            "*input_quantizer": {"num_bits": 8, "axis": None},
        }
    if options.kv_cache_dtype == "fp8":
        quantizers["*[kv]_bmm_quantizer"] = _E4M3
    rules = [
        {"quantizer_name": "*", "enable": False},
        *({"quantizer_name": name, "cfg": settings} for name, settings in quantizers.items()),
        {"quantizer_name": "*lm_head*", "enable": False},
        {"quantizer_name": "*.experts.*", "enable": False},
        {"quantizer_name": "*", "parent_class": "nn.Embedding", "enable": False},
        {"quantizer_name": "*", "parent_class": "nn.LayerNorm", "enable": False},
    ]
    return {"quant_cfg": rules, "algorithm": algorithm}


class _Feeder:
    """ModelOpt's forward loop. Its first run gathers statistics, and only AWQ asks for another."""

    def __init__(
        self, windows: torch.Tensor, batch_size: int, files: dict[Matrix, Path], progress: Progress
    ) -> None:
        self._windows, self._batch_size = windows, batch_size
        self._files, self._progress = files, progress
        self._has_run = False

    def __call__(self, model: Any) -> None:
        if self._has_run:
            few = self._windows[:_SEARCH_WINDOWS, :_SEARCH_LENGTH]
            self._run(model, "Searching channel scales", [few], lambda matrix, x: None)
            return
        self._has_run = True
        sums = {
            matrix: np.lib.format.open_memmap(path, "w+", np.float32, (matrix.columns,) * 2)
            for matrix, path in self._files.items()
        }

        def add_moments(matrix: Matrix, x: torch.Tensor) -> None:
            x = x.reshape(-1, matrix.columns).float()
            moments = (x.T @ x).cpu().numpy()
            if not np.isfinite(moments.trace()):
                raise BuildError(f"the inputs of {matrix.name} overflow on the calibration text")
            sums[matrix] += moments

        self._run(model, "Calibrating", self._windows.split(self._batch_size), add_moments)

    def _run(
        self,
        model: Any,
        stage: str,
        batches: Sequence[torch.Tensor],
        observe: Callable[[Matrix, torch.Tensor], None],
    ) -> None:
        done, total = 0, len(batches) * len(self._files)

        def hook(matrix: Matrix, module: Any, arguments: tuple[torch.Tensor, ...]) -> None:
            nonlocal done
            self._progress(stage, done, total)
            observe(matrix, arguments[0])
            done += 1

        with ExitStack() as hooks:
            for matrix in self._files:
                layer = model.get_submodule(matrix.layers[0])
                hooks.enter_context(layer.register_forward_pre_hook(partial(hook, matrix)))
            for batch in batches:
                model.base_model(batch.to(model.device), use_cache=False)  # no head: no logits


def _inputs_of(model: Any, matrix: Matrix, moments_file: Path, qformat: str) -> Inputs:
    if matrix.role == "router":
        return Inputs(moments_file)
    quantizers = [model.get_submodule(layer).input_quantizer for layer in matrix.layers]
    if qformat == "fp8":
        return Inputs(moments_file, fp8_scale=fp8_scale(float(quantizers[0].amax)))
    if quantizers[0].pre_quant_scale is None:
        return Inputs(moments_file)
    scales = np.stack([q.pre_quant_scale.float().cpu().numpy().ravel() for q in quantizers])
    return Inputs(moments_file, channel_scales=_shared_scales(scales))


def _shared_scales(scales: Floats) -> Floats:
    """Layers that are fused read one input, so they get the geometric mean of their scales.

    It is centred on 1 and bounded, which keeps scaled activations within a 16-bit type's range.
    """
    logs = np.log(scales).mean(axis=0)
    return np.asarray(np.exp(logs - np.median(logs)).clip(1 / 64, 8), np.float32)


def _kv_scales(model: Any) -> dict[str, tuple[float, float]]:
    return {
        name: (fp8_scale(float(m.k_bmm_quantizer.amax)), fp8_scale(float(m.v_bmm_quantizer.amax)))
        for name, m in model.named_modules()
        if hasattr(m, "k_bmm_quantizer")
    }
