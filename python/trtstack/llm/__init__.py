"""Text generation, with vLLM's names and defaults."""

from trtstack.conversation import TextOptions
from trtstack.llm.dispatcher import Job
from trtstack.llm.future import RequestFuture
from trtstack.llm.generation import Update
from trtstack.llm.llm import LLM
from trtstack.llm.lora_request import LoRARequest
from trtstack.llm.outputs import CompletionOutput, Logprob, RequestError, RequestOutput
from trtstack.llm.pooling import EmbeddingRequestOutput, ScoringRequestOutput
from trtstack.llm.requests import PreparedRequest
from trtstack.llm.sampling_params import SamplingParams
from trtstack.llm.structured_outputs import StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "Job",
    "LoRARequest",
    "Logprob",
    "PreparedRequest",
    "RequestError",
    "RequestFuture",
    "RequestOutput",
    "SamplingParams",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextOptions",
    "Update",
]
