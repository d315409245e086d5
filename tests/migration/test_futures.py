"""`generate_async`, as TensorRT-LLM's programs use it."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from api.scripted_model import ENDLESS, NAN_ID, PROMPT, PROMPT_IDS, SCRIPT, TEXT
from trtstack import LLM, RequestError, RequestOutput, SamplingParams, llmapi

WHOLE = SamplingParams(temperature=0, max_tokens=64)
FOREVER = SamplingParams(temperature=0, max_tokens=ENDLESS, ignore_eos=True)


@pytest.fixture
def llm(scripted_engine):
    with LLM(model=scripted_engine, num_threads=1) as llm:
        yield llm


def completes(llm):
    deadline = time.monotonic() + 20
    while not any(step.num_completed_requests for step in llm.get_stats()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return True


@pytest.mark.parametrize("streaming", [{}, {"streaming": False}, {"streaming": True}])
def test_every_way_to_wait_gives_the_whole_output(llm, streaming):
    def start():
        return llm.generate_async(PROMPT, WHOLE, **streaming)

    made_outside_the_loop = start()

    async def main():
        together = await asyncio.gather(start(), start().aresult(), made_outside_the_loop)
        return [await start(), *together, *[await f for f in asyncio.as_completed([start()])]]

    expected = llm.generate(PROMPT, WHOLE).outputs
    assert expected[0].text == TEXT
    for output in (*asyncio.run(main()), start().result(timeout=20), [*start()][-1]):
        assert isinstance(output, RequestOutput) and output.finished
        assert (output.prompt, output.prompt_token_ids) == (PROMPT, PROMPT_IDS)
        assert output.outputs == expected


def test_a_stream_is_cumulative_and_has_diffs(llm):
    params = SamplingParams(temperature=0, max_tokens=64, n=2, logprobs=1)

    async def main():
        texts, ids, scores = ["", ""], [[], []], [[], []]
        async for output in llm.generate_async(
            inputs=PROMPT, sampling_params=params, streaming=True
        ):
            for each in output.outputs:
                texts[each.index] += each.text_diff
                ids[each.index] += each.token_ids_diff
                scores[each.index] += each.logprobs_diff
                assert (each.text, each.token_ids) == (texts[each.index], ids[each.index])
                assert each.length == len(scores[each.index])
        return texts, ids

    assert asyncio.run(main()) == ([TEXT] * 2, [SCRIPT] * 2)
    lengths = [o.outputs[0].length for o in llm.generate_async(PROMPT, WHOLE, streaming=True)]
    assert lengths == sorted(set(lengths)) and len(lengths) > 1


def test_a_wake_up_without_an_event_repeats_nothing(llm):
    """The thread that delivers an event may wake a reader that has already taken it."""
    future = llm.generate_async(PROMPT, FOREVER, streaming=True)
    late = future._inbox
    deliver = late.put

    def wake_early(event):
        while late.waiters:
            late.waiters.popleft()()
        time.sleep(0.001)
        deliver(event)

    future._job.receive = wake_early
    ids = [token for _ in range(100) for token in next(future).outputs[0].token_ids_diff]
    assert ids == future.outputs[0].token_ids


def test_only_trtstacks_own_llm_yields_deltas_by_default(llm, scripted_engine):
    async def texts(llm):
        return [output.outputs[0].text async for output in llm.generate_async(PROMPT, WHOLE)]

    deltas = asyncio.run(texts(llm))
    assert len(deltas) > 1 and "".join(deltas) == TEXT
    with llmapi.LLM(scripted_engine, num_threads=1) as theirs:
        assert asyncio.run(texts(theirs)) == [TEXT]
        assert theirs.generate(PROMPT).outputs[0].token_ids == SCRIPT[:32]
        assert theirs.get_stats(timeout=2)[0]["kvCacheStats"]["maxNumBlocks"] > 0


def test_futures_run_together_whichever_is_waited_for(llm):
    params, futures = SamplingParams(temperature=0), []
    for length in (3, 5, 40):
        params.max_tokens = length
        futures.append(llm.generate_async(PROMPT, params))
    assert llm.get_stats() == []
    futures[0].result()
    assert all(future.request_id for future in futures)
    with ThreadPoolExecutor() as pool:
        lengths = pool.map(lambda future: future.result().outputs[0].length, futures * 3)
    assert list(lengths) == [3, 5, len(SCRIPT)] * 3


def test_a_timeout_leaves_it_running_and_abort_ends_it(llm):
    future = llm.generate_async(PROMPT, FOREVER)
    with pytest.raises(TimeoutError):
        future.result(timeout=0.05)
    assert not (future.done() or future.aborted())
    future.abort()
    assert future.result().outputs[0].finish_reason == "abort"
    assert future.done() and future.aborted()


def test_dropping_a_future_cancels_it(llm):
    future = llm.generate_async(PROMPT, FOREVER, streaming=True)
    next(future)
    del future
    assert completes(llm)


def test_shutdown_ends_futures(llm):
    future = llm.generate_async(PROMPT, FOREVER, streaming=False)
    llm.shutdown()
    assert future.result().outputs[0].finish_reason == "abort"


def test_errors_come_to_whoever_waits(llm):
    refused, failing = llm.generate_async([10**6]), llm.generate_async([NAN_ID])
    for future, message in ((refused, "outside the vocabulary"), (failing, "NaN")) * 2:
        with pytest.raises(RequestError, match=message) as error:
            future.result()
        assert error.value.refused == (future is refused)
    with pytest.raises(RequestError, match="outside the vocabulary"):
        llm.generate_async([10**6], streaming=True)
