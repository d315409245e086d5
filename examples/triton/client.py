"""Streams a continuation from Triton over gRPC. Needs `pip install "tritonclient[grpc]"`."""

import argparse
import asyncio
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
import tritonclient.grpc.aio as grpc
from tritonclient.utils import np_to_triton_dtype


def tensor(name: str, value: object, dtype: type) -> grpc.InferInput:
    array = np.array([[value]], dtype)  # a batch of one
    declared = grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return declared.set_data_from_numpy(array)


async def stream(address: str, prompt: str, max_tokens: int) -> None:
    async def requests() -> AsyncIterator[dict[str, Any]]:
        inputs = [
            tensor("text_input", prompt, object),
            tensor("max_tokens", max_tokens, np.int32),
            tensor("stream", True, bool),
        ]
        outputs = [grpc.InferRequestedOutput("text_output")]
        yield {"model_name": "ensemble", "inputs": inputs, "outputs": outputs}

    async with grpc.InferenceServerClient(address) as client:
        async for result, error in client.stream_infer(requests()):
            if error is not None:
                raise SystemExit(str(error))
            print(result.as_numpy("text_output")[0].decode(), end="", flush=True)
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--address", default="127.0.0.1:8001")
    parser.add_argument("--max-tokens", type=int, default=100)
    arguments = parser.parse_args()
    asyncio.run(stream(arguments.address, arguments.prompt, arguments.max_tokens))
