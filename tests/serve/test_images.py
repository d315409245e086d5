"""Images in chat completions, through the official client."""

import asyncio
import threading

import numpy as np
import openai
import pytest
from PIL import Image

from support.server import MODEL, Server
from support.vision import data_url, picture, question
from trtstack import LLM, SamplingParams
from trtstack.frontend.workers import Workers, admit_size


def asking(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]


@pytest.fixture(scope="module")
def engine(seeing_checkpoint, engine_for):
    return engine_for(seeing_checkpoint("idefics3"))


@pytest.fixture(scope="module")
def server(engine):
    with Server(engine, env={"PYTHONPROFILEIMPORTTIME": "1"}) as running:
        yield running


def test_a_chat_with_images(engine, server):
    image = picture(1200, 700)
    with LLM(engine, num_threads=1) as llm:
        params = SamplingParams(temperature=0, max_tokens=5, logprobs=1)
        [expected] = llm.chat([question(image, "What is it?")], params)
    url = data_url(image, compress_level=1)
    with server.client() as client:
        create = client.chat.completions.create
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
        response = client.responses.create(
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


def test_a_phones_photograph_fits_the_default_body(server):
    noise = np.random.default_rng(0).integers(0, 256, (3024, 4032, 3), np.uint8)
    url = data_url(Image.fromarray(noise), "JPEG", quality=85)
    assert 10e6 < len(url) < 14e6
    reply = server.http.post(
        "/v1/chat/completions", json={"messages": asking(url), "max_tokens": 1}
    )
    assert reply.status_code == 200, reply.text


def test_images_in_messages_and_their_tool_results(server):
    def shown(seed):
        data = data_url(picture(90, 50, seed)).partition(",")[2]
        return {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": data},
        }

    def turns(*results):
        call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": list(results)}
        said = [("user", shown(0)), ("assistant", call), ("user", result)]
        return {"model": MODEL, "messages": [{"role": r, "content": [part]} for r, part in said]}

    with server.anthropic("none") as client:
        without, counted = (
            client.messages.count_tokens(**each) for each in (turns(), turns(shown(1)))
        )
        first, same, other = (
            client.messages.create(**turns(shown(seed)), max_tokens=1).usage for seed in (1, 1, 2)
        )
    assert first.input_tokens + first.cache_read_input_tokens == counted.input_tokens
    assert counted.input_tokens > without.input_tokens + 7 * 9  # its tiles
    assert 0 < other.cache_read_input_tokens <= without.input_tokens < same.cache_read_input_tokens


def test_images_in_responses_keep_their_detail_when_stored(server):
    def ask(detail):
        shown = [{"type": "input_image", "image_url": data_url(picture(90, 50)), "detail": detail}]
        call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "1", "output": shown}
        items = [{"role": "user", "content": shown}, call, result]
        first = responses.create(model=MODEL, input=items, max_output_tokens=1)
        more = {"model": MODEL, "input": "And?", "previous_response_id": first.id}
        second = responses.create(**more, max_output_tokens=1).usage
        assert second.input_tokens == responses.input_tokens.count(**more).input_tokens
        assert second.input_tokens_details.cached_tokens > first.usage.input_tokens - 32
        return second.input_tokens

    with server.client() as client:
        responses = client.responses
        assert ask("high") > ask("low") + 2 * 6 * 9  # each image's tiles but the whole
        with pytest.raises(openai.BadRequestError, match="detail is one of"):
            ask("sharp")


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
