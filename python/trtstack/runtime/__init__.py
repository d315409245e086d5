"""Replaces `tensorrt_llm.runtime`."""

from types import SimpleNamespace as SamplingConfig

from trtstack.runtime.runner import ModelRunnerCpp
from trtstack.runtime.scripts import decode_words_list

ModelRunner = ModelRunnerCpp
PYTHON_BINDINGS = True

__all__ = [
    "PYTHON_BINDINGS",
    "ModelRunner",
    "ModelRunnerCpp",
    "SamplingConfig",
    "decode_words_list",
]
