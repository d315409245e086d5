"""Measures an engine in this process, through `LLM`."""

import time
from typing import Any

from trtstack.bench.client import Exchange, is_chat, peak_resident_bytes
from trtstack.llm import LLM, SamplingParams


class EngineClient:
    def __init__(self, llm: LLM, ignore_eos: bool) -> None:
        self._llm = llm
        self._ignore_eos = ignore_eos
        self._gpu_bytes = 0

    async def ask(self, prompt: Any, max_tokens: int, exchange: Exchange) -> None:
        params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=self._ignore_eos)
        try:
            prompt = self._llm.chat_prompt(prompt) if is_chat(prompt) else prompt
            async for delta in self._llm.generate_async(prompt, params):
                exchange.chunk_times.append(time.perf_counter())
                exchange.text += delta.outputs[0].text
                exchange.output_tokens += len(delta.outputs[0].token_ids)
        except ValueError as error:
            exchange.error = str(error)
        else:
            exchange.input_tokens = len(delta.prompt_token_ids)
            exchange.cached_tokens = delta.num_cached_tokens

    def describe(self) -> dict[str, Any]:
        engine = self._llm.engine
        return {"engine": str(engine.path), "config": engine.config, **vars(self._llm.limits)}

    def peak_memory(self) -> dict[str, int]:
        steps = self._llm.get_stats()
        self._gpu_bytes = max([self._gpu_bytes, *(step.gpu_mem_usage for step in steps)])
        peaks = {"resident": peak_resident_bytes("self"), "gpu": self._gpu_bytes}
        return {kind: size for kind, size in peaks.items() if size}
