"""Finds what the tensorrt target needs, without importing TensorRT."""

import importlib.util

BACKEND_LIBRARY = "libtrtstack_tensorrt.so"  # the plugin shells and the runner
CONTRACTS_LIBRARY = "libtrtstack_plugin_contracts.so"  # enough of the plugins to build an engine
FULL, RTX = "tensorrt", "tensorrt_rtx"

NO_TENSORRT = (
    "TensorRT is not installed: run `pip install '.[tensorrt]'` in trtstack's source folder, or "
    "`pip install tensorrt-rtx-cu13`, which can build with no GPU"
)
NO_BACKEND = (
    "the TensorRT back end is not installed: unpack NVIDIA's archive of your TensorRT's flavour "
    "and major version (its wheels have no headers), then with nvcc on the path run "
    "`TensorRT_ROOT=FOLDER pip install . -C cmake.define.TRTSTACK_CUDA=ON` in trtstack's source "
    "folder"
)


def installed_flavours() -> list[str]:
    """The modules that can build an engine, the preferred one first."""
    specs = {name: importlib.util.find_spec(name) for name in (FULL, RTX)}
    # A mere folder of that name, on the module path, has no origin.
    return [name for name, spec in specs.items() if spec is not None and spec.origin]
