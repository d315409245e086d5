"""Ahead-of-time compiled LLM inference.

`LLM` works on text, and `trtstack.executor` on token ids.
"""

import importlib
from typing import TYPE_CHECKING

from trtstack.compat import modules

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CompletionOutput",
    "LoRARequest",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]

modules.install()

if TYPE_CHECKING:
    from trtstack.llm import (
        LLM,
        CompletionOutput,
        Logprob,
        LoRARequest,
        RequestError,
        RequestOutput,
        SamplingParams,
        StructuredOutputsParams,
    )
else:

    def __getattr__(name):
        # On first use, so that `trtstack doctor` works even where the C++ module does not load.
        if name in __all__:
            return getattr(importlib.import_module("trtstack.llm"), name)
        if name.endswith(("Config", "Params", "Prompt", "Algo")):
            return getattr(importlib.import_module("trtstack.llmapi"), name)
        if name.startswith("mpi_"):
            return getattr(importlib.import_module("trtstack.runtime.scripts"), name)
        if name in modules.TOP_MODULES:
            return importlib.import_module(f"trtstack.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
