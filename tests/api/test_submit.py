"""What `LLM` offers front ends."""

import asyncio
import queue
import sys
import threading

import pytest

from api.scripted_model import ENDLESS, NAN_ID, PROMPT, PROMPT_IDS, SCRIPT
from trtstack import RequestError, SamplingParams
from trtstack.executor import FinishReason, KvTransfer, OutputConfig, Request, SamplingConfig
from trtstack.llm import StructuredOutputsParams, TextOptions


def run(llm, request, **options):
    events = queue.SimpleQueue()
    llm.submit(request, events.put, **options)
    return until_the_end(events)


def until_the_end(events):
    updates = [events.get(timeout=60)]
    while not (isinstance(updates[-1], RequestError) or updates[-1].finished):
        updates.append(events.get(timeout=60))
    return updates


def wait_until_completed(llm, count):
    while count > 0:
        count -= sum(step.num_completed_requests for step in llm.get_stats())


def test_a_request_runs_as_it_is(llm):
    config = OutputConfig(return_generation_logits=True)
    request = Request(PROMPT_IDS, 9, stop_words=[SCRIPT[1:3]], output_config=config, client_id=7)
    [update] = run(llm, request)
    assert update.result.output_token_ids == [PROMPT_IDS + SCRIPT[:3]]
    assert update.result.finish_reasons == [FinishReason.STOP_WORDS]
    assert update.result.generation_logits.shape == (1, 3, 320)
    assert (update.text, update.finish_reason, request.client_id) == ("", "stop", 7)


def test_text_ends_at_a_stop_string(llm):
    request = Request(PROMPT_IDS, ENDLESS, streaming=True)
    updates = run(llm, request, text=TextOptions(stop=["def"]))
    assert "".join(update.text for update in updates) == "abc"
    assert [token for update in updates for token in update.token_ids] == SCRIPT[:6]
    assert updates[-1].stop_string == "def"
    with pytest.raises(RequestError, match="each token once"):
        llm.submit(Request(PROMPT_IDS, 1), print, text=TextOptions())


def test_a_cancelled_job_gets_its_last_update(llm):
    events = queue.SimpleQueue()
    llm.submit(Request(PROMPT_IDS, ENDLESS), events.put).cancel()
    assert until_the_end(events)[-1].finish_reason == "abort"


def test_a_cancelled_streams_queued_tokens_are_dropped(llm):
    events, jobs, may_go_on = queue.SimpleQueue(), [], threading.Event()
    request = Request(PROMPT_IDS, 20, streaming=True)

    def block(_):
        jobs.append(llm.submit(request, events.put, text=TextOptions()))
        may_go_on.wait()

    llm.submit(Request(PROMPT_IDS, 1), block)
    wait_until_completed(llm, 2)
    while not jobs:
        pass
    jobs[0].cancel()
    may_go_on.set()
    [last] = until_the_end(events)
    assert (last.text, last.token_ids, last.finish_reason) == ("", [], "abort")


def test_long_answers_wait_for_a_short_one_that_ended_after_them(llm):
    events, ended = queue.SimpleQueue(), threading.Event()

    def submit_long(_):
        sampling = SamplingConfig(num_return_sequences=3, top_k=2)
        llm.submit(Request(PROMPT_IDS, 100, sampling_config=sampling), events.put)
        ended.wait()

    llm.submit(Request(PROMPT_IDS, 1), submit_long)
    wait_until_completed(llm, 2)
    llm.submit(Request(PROMPT_IDS, 1), events.put)
    wait_until_completed(llm, 1)
    ended.set()
    updates = [events.get(timeout=60) for _ in range(4)]
    assert [len(update.token_ids) - len(PROMPT_IDS) for update in updates] == [1, 100, 100, 100]
    assert [update.finished for update in updates] == [True, False, False, True]


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit, asyncio.CancelledError])
def test_a_receiver_that_raises_ends_its_own_job_alone(llm, capsys, error):
    events = queue.SimpleQueue()

    def receive(event):
        events.put(event)
        raise error

    llm.submit(Request(PROMPT_IDS, ENDLESS, streaming=True), receive)
    assert until_the_end(events)[-1].finish_reason == "abort"
    assert run(llm, Request(PROMPT_IDS, 5))[-1].finish_reason == "length"
    assert error.__name__ in capsys.readouterr().err


def test_a_receiver_that_exits_stops_its_loop_and_loses_no_event(llm):
    loop, submitted = asyncio.new_event_loop(), threading.Event()
    ended = loop.create_future()

    def submit_both(_):  # holds the dispatcher until both have ended, so they come together
        llm.submit(Request(PROMPT_IDS, 1), lambda _: sys.exit(3), loop=loop)
        llm.submit(Request(PROMPT_IDS, 2), ended.set_result, loop=loop)
        submitted.wait()

    llm.submit(Request(PROMPT_IDS, 1), submit_both)
    wait_until_completed(llm, 3)
    submitted.set()
    with pytest.raises(SystemExit):
        loop.run_until_complete(ended)
    assert loop.run_until_complete(asyncio.wait_for(ended, 60)).finish_reason == "length"
    loop.close()


def test_a_receiver_cannot_wait_for_its_own_llm(llm):
    started = llm.stream(PROMPT)
    next(started)

    async def first_delta():
        return await anext(llm.generate_async(PROMPT))

    errors = queue.SimpleQueue()

    def receive(wait):
        try:
            wait()
        except RuntimeError as error:
            errors.put(error)

    for wait in (
        lambda: llm.generate(PROMPT),
        lambda: next(llm.stream(PROMPT)),
        lambda: list(started),
        lambda: asyncio.run(first_delta()),
    ):
        llm.submit(Request(PROMPT_IDS, 1), lambda _, wait=wait: receive(wait))
        assert "callback cannot wait" in str(errors.get(timeout=60))


def test_a_receiver_may_close_its_llm(llm):
    events = queue.SimpleQueue()
    llm.submit(Request(PROMPT_IDS, ENDLESS), events.put)
    llm.submit(Request(PROMPT_IDS, 1), lambda _: llm.close())
    assert until_the_end(events)[-1].finish_reason == "abort"


def test_errors_tell_a_refusal_from_a_failure(llm):
    assert run(llm, Request([999], 1))[0].refused
    with pytest.raises(RequestError, match="NaN") as failure:
        llm.generate([NAN_ID])
    assert not failure.value.refused
    llm.generate(PROMPT)
    assert llm.failure() is None
    llm.close()
    assert "closed" in llm.failure()


def test_a_transfer_reaches_the_request(llm):
    assert llm.prepare(PROMPT, kv_transfer=KvTransfer.SEND).request.kv_transfer is KvTransfer.SEND


def test_structured_outputs(llm):
    choices = StructuredOutputsParams(choice=["z.z", "y|y"])
    [result] = llm.generate(PROMPT, SamplingParams(n=8, seed=0, structured_outputs=choices))
    assert {output.text for output in result.outputs} <= {"z.z", "y|y"}


@pytest.mark.parametrize(
    "fields", [{}, {"regex": "a", "json_object": True}, {"choice": "ab"}, {"json": {"a": object}}]
)
def test_structured_outputs_are_checked(fields):
    with pytest.raises(ValueError, match="structured_outputs"):
        StructuredOutputsParams(**fields)
