"""Text generation, with vLLM's names and defaults."""

from trtstack.llm.llm import LLM
from trtstack.llm.outputs import CompletionOutput, Logprob, RequestError, RequestOutput
from trtstack.llm.sampling_params import SamplingParams

__all__ = ["LLM", "CompletionOutput", "Logprob", "RequestError", "RequestOutput", "SamplingParams"]
