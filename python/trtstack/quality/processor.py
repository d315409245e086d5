"""Where the unquantized model runs: on a GPU through PyTorch, or on the CPU through NumPy."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtstack_builder import BuildError
from trtstack_builder.operations.arithmetic import Array
from trtstack_machine import gpu


class Processor:
    """The CPU. Arrays come from `put` or `zeros`, and functions of them from `xp`."""

    xp: Any = np

    def __init__(self, name: str = "the CPU") -> None:
        self.name = name

    def put(self, array: NDArray[Any]) -> Array:
        return array

    def get(self, array: Array) -> NDArray[Any]:
        return np.ascontiguousarray(array)

    def zeros(self, *shape: int) -> Array:
        return np.zeros(shape, np.float32)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with np.errstate(over="ignore", invalid="ignore"):  # results are checked to be finite
            yield


class TorchProcessor(Processor):
    def __init__(self, device: str, name: str) -> None:
        super().__init__(name)
        self.xp, self._device = importlib.import_module("torch"), device

    def put(self, array: NDArray[Any]) -> Array:
        return self.xp.tensor(np.ascontiguousarray(array), device=self._device)

    def get(self, array: Array) -> NDArray[Any]:
        return np.ascontiguousarray(array.cpu().numpy())

    def zeros(self, *shape: int) -> Array:
        return self.xp.zeros(shape, dtype=self.xp.float32, device=self._device)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            yield
        except self.xp.OutOfMemoryError:
            raise BuildError(
                f"one layer of the model does not fit the free memory of {self.name}: free some, "
                "lower --calib-batch-size if you calibrate, or set CUDA_VISIBLE_DEVICES= to use "
                "the CPU"
            ) from None
        finally:
            self.xp.cuda.empty_cache()  # an engine may need the card next


def choose_processor() -> Processor:
    """The first GPU if PyTorch can use it. If it cannot, the CPU's name says why."""
    if not gpu.probe_gpus().gpus:
        return Processor()
    try:
        torch = importlib.import_module("torch")
    except (ImportError, OSError):
        return Processor("the CPU (the GPU needs PyTorch: pip install '.[quantize]')")
    if torch.cuda.is_available():
        try:
            (torch.ones(1, device="cuda") + 1).item()  # it may have no kernels for this card
            return TorchProcessor("cuda", torch.cuda.get_device_name())
        except RuntimeError as error:
            return Processor(f"the CPU (PyTorch reports: {str(error).splitlines()[0]})")
    return Processor(f"the CPU (PyTorch {torch.__version__} cannot use this GPU or its driver)")
