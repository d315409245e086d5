"""Images in chat completions, through the official client."""

import asyncio
import threading

import openai
import pytest

from support.server import MODEL, Server
from support.vision import data_url, picture, question
from trtstack import LLM, SamplingParams
from trtstack.frontend.workers import Workers, admit_size


def asking(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]


def test_a_chat_with_images(seeing_checkpoint, engine_for):
    engine, image = engine_for(seeing_checkpoint("idefics3")), picture(1200, 700)
    with LLM(engine, num_threads=1) as llm:
        params = SamplingParams(temperature=0, max_tokens=5, logprobs=1)
        [expected] = llm.chat([question(image, "What is it?")], params)
    url = data_url(image, compress_level=1)
    with Server(engine, env={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        create = server.client().chat.completions.create
        settings = {"model": MODEL, "temperature": 0, "max_tokens": 5, "logprobs": True}
        for bad, fault in [
            ([f"{server.url}/health"], "nothing is fetched"),
            ([url, url[: len(url) // 8 * 4]], "image 1: it cannot be decoded"),
            ([data_url(picture(9, 9))] * 50, "maximum context length"),
        ]:
            with pytest.raises(openai.BadRequestError, match=fault):
                create(messages=asking(*bad), **settings)
        first, second = (create(messages=asking(url), **settings) for _ in range(2))
        counted = server.http.post("/tokenize", json={"messages": asking(url)}).json()["count"]
        part = {"type": "input_image", "image_url": url, "detail": "auto"}
        content = [part, {"type": "input_text", "text": "What is it?"}]
        response = server.client().responses.create(
            model=MODEL, input=[{"role": "user", "content": content}], max_output_tokens=16
        )
        imported = {line.rpartition("|")[2].strip() for line in server.log().splitlines()}
    for reply in first, second:
        total = sum(token.logprob for token in reply.choices[0].logprobs.content)
        assert total == pytest.approx(expected.outputs[0].cumulative_logprob, abs=1e-5)
        assert reply.usage.prompt_tokens == counted == len(expected.prompt_token_ids)
    assert response.usage.input_tokens == counted
    assert second.usage.prompt_tokens_details.cached_tokens > 0
    assert "PIL.Image" in imported
    assert not imported & {"torch", "transformers"}


def test_a_small_file_of_many_pixels_leaves_the_small_requests_threads():
    started, release = threading.Semaphore(0), threading.Event()

    def large():
        started.release()
        admit_size(1 << 30)
        return release.wait(60)

    async def run():
        workers = Workers()
        slow = [asyncio.create_task(workers.run(10, large)) for _ in range(3)]
        for _ in slow:
            assert await asyncio.to_thread(started.acquire, timeout=30)
        await asyncio.wait_for(workers.run(10, release.set), 30)
        assert await asyncio.gather(*slow) == [True] * 3
        workers.join()

    asyncio.run(run())
