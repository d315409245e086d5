"""The token-level executor inside an asyncio service. Three clients share it, and one hangs up.

    python examples/python/asyncio_service.py ENGINE

A service that works on text can use `LLM.generate_async`, which does all of this.
"""

import argparse
import asyncio
import contextlib
from collections.abc import AsyncGenerator
from pathlib import Path

import trtstack.executor as trtllm
from trtstack.text import Tokenizer


class TokenService:
    """One task takes every response from the executor, and routes it to its request's queue."""

    def __init__(self, executor: trtllm.Executor) -> None:
        self._executor = executor
        self._queues: dict[int, asyncio.Queue[trtllm.Response]] = {}

    async def route_responses(self) -> None:
        """Runs until the executor has shut down."""
        while responses := await asyncio.to_thread(lambda: self._executor.await_responses()):
            for response in responses:
                if queue := self._queues.get(response.request_id):
                    queue.put_nowait(response)

    async def generate(self, prompt: list[int], max_tokens: int) -> AsyncGenerator[int, None]:
        request = trtllm.Request(prompt, max_tokens, streaming=True)
        request_id = self._executor.enqueue_request(request)
        # Nothing is awaited between these two lines, so no response can be missed.
        queue = self._queues[request_id] = asyncio.Queue()
        try:
            while True:
                result = (await queue.get()).result  # raises if the response is an error
                for token in result.output_token_ids[0]:
                    yield token
                if result.is_final:
                    return
        finally:
            del self._queues[request_id]
            self._executor.cancel_request(request_id)  # does nothing to a finished request


async def client(service: TokenService, tokenizer: Tokenizer, prompt: str, patience: int) -> None:
    """Asks for 12 tokens, and hangs up after `patience` of them."""
    tokens = []
    async with contextlib.aclosing(service.generate(tokenizer.encode(prompt), 12)) as stream:
        async for token in stream:
            tokens.append(token)
            if len(tokens) == patience:
                break
    print(f"{len(tokens):2} tokens: {prompt + tokenizer.decode(tokens)!r}")


async def serve(engine: Path) -> None:
    tokenizer = Tokenizer(engine)
    executor = trtllm.Executor(engine, trtllm.ModelType.DECODER_ONLY, trtllm.ExecutorConfig())
    service = TokenService(executor)
    router = asyncio.create_task(service.route_responses())
    try:
        await asyncio.gather(
            client(service, tokenizer, "The capital of France is", patience=12),
            client(service, tokenizer, "One, two, three,", patience=12),
            client(service, tokenizer, "Once upon a time", patience=3),
        )
    finally:
        executor.shutdown(cancel=True)
        await router


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="The executor inside an asyncio service.")
    parser.add_argument("engine", type=Path, help="an engine directory with a tokenizer")
    asyncio.run(serve(parser.parse_args().engine))
