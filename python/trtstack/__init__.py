"""Ahead-of-time compiled LLM inference.

`LLM` works on text, and `trtstack.executor` on token ids.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]

if TYPE_CHECKING:
    from trtstack.llm import (
        LLM,
        CompletionOutput,
        Logprob,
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
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
