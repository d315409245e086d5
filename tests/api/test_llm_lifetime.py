"""Threads, event loops, cancellation, Ctrl-C and exit."""

import asyncio
import gc
import linecache
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from api.scripted_model import ENDLESS, NAN_ID, PROMPT, TEXT
from trtstack import LLM, RequestError, SamplingParams
from trtstack.executor import QueueFullError

WHOLE = SamplingParams(temperature=0, max_tokens=100)
FOREVER = SamplingParams(temperature=0, max_tokens=ENDLESS, ignore_eos=True)


def assert_idle(llm):
    """A new request runs alone, and soon, and every block is free after it."""
    llm.generate(PROMPT, WHOLE)
    steps = llm.get_stats()
    while not (steps and steps[-1].num_completed_requests):  # the record may trail the response
        steps += llm.get_stats()
    assert steps[-1].iter < ENDLESS
    assert steps[-1].num_active_requests == steps[-1].kv_cache_stats.used_num_blocks == 0


def test_threads_and_tasks_share_one_llm(llm):
    def stream(length):
        params = SamplingParams(temperature=0, max_tokens=length)
        return "".join(delta.outputs[0].text for delta in llm.stream(PROMPT, params))

    async def stream_async(length):
        deltas = llm.generate_async(PROMPT, SamplingParams(temperature=0, max_tokens=length))
        return "".join([delta.outputs[0].text async for delta in deltas])

    async def gather(lengths):
        return await asyncio.gather(*map(stream_async, lengths))

    lengths = range(1, 27)
    with ThreadPoolExecutor(8) as pool:
        loops = [pool.submit(asyncio.run, gather(lengths)) for _ in range(2)]
        texts = [list(pool.map(stream, lengths)), *(loop.result() for loop in loops)]
    assert texts == [[TEXT[:length] for length in lengths]] * 3


def test_abandoning_a_stream_cancels_it(llm):
    for _ in llm.stream(PROMPT, FOREVER):
        break
    llm.stream(PROMPT, FOREVER)  # never started
    assert_idle(llm)


def test_a_stop_string_ends_the_request_though_nobody_reads(llm):
    params = SamplingParams(temperature=0, max_tokens=ENDLESS, ignore_eos=True, stop="c", n=2)
    stream = llm.stream(PROMPT, params)
    next(stream)
    while not any(step.num_completed_requests for step in llm.get_stats()):
        pass
    assert_idle(llm)


def test_cancelling_a_task_cancels_its_request(llm):
    async def consume(started):
        async for _ in llm.generate_async(PROMPT, FOREVER):
            started.set()

    async def main():
        task = asyncio.create_task(consume(started := asyncio.Event()))
        await started.wait()
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        assert_idle(llm)
        with pytest.raises(RequestError, match="NaN"):
            await anext(llm.generate_async([NAN_ID]))

    asyncio.run(main())


def test_closing_an_event_loop_cancels_its_requests(llm):
    loop, stream = asyncio.new_event_loop(), llm.generate_async(PROMPT, FOREVER)
    loop.run_until_complete(anext(stream))
    loop.close()
    assert_idle(llm)


def test_a_stream_cannot_move_to_another_event_loop(llm):
    loop, stream = asyncio.new_event_loop(), llm.generate_async(PROMPT, FOREVER)
    loop.run_until_complete(anext(stream))
    loop.close()

    async def read_on():
        return [delta async for delta in stream]

    with pytest.raises(RuntimeError, match="loop that started it"):
        asyncio.run(read_on())
    assert_idle(llm)


@pytest.mark.parametrize("function", ["enqueue_requests", "start", "run_batch"])
def test_ctrl_c_at_any_line_cancels_the_batch(llm, function):
    def interrupt_at(lines_left):
        def trace(frame, event, _):
            nonlocal lines_left
            if frame.f_code.co_name != function:
                return None
            if event == "line":
                lines_left -= 1
                line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
                if lines_left < 0 or "events.get()" in line:
                    raise KeyboardInterrupt
            return trace

        return trace

    for lines in range(20):
        # If no line is left to interrupt, the refused prompt ends the batch.
        with pytest.raises((KeyboardInterrupt, RequestError)):
            sys.settrace(interrupt_at(lines))
            try:
                llm.generate([PROMPT, [NAN_ID]], FOREVER)
            finally:
                sys.settrace(None)
        llm.generate(PROMPT, WHOLE)
        llm.get_stats()
        assert_idle(llm)


def test_a_failed_batch_leaves_nothing_running(llm):
    with pytest.raises(RequestError, match="prompt 2"):
        llm.generate([PROMPT, PROMPT, [NAN_ID]], FOREVER)
    assert_idle(llm)


def test_a_full_queue_is_reported(scripted_engine):
    with LLM(scripted_engine, num_threads=1, max_batch_size=1, max_queue_size=2) as llm:
        with pytest.raises(QueueFullError):
            llm.generate([PROMPT] * 10, FOREVER)
        assert_idle(llm)


def test_closing_aborts_running_requests_and_refuses_new_ones(llm):
    stream = llm.stream(PROMPT, FOREVER)
    next(stream)
    llm.close()
    *_, last = stream
    assert last.finished and last.outputs[0].finish_reason == "abort"
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate(PROMPT)


def test_a_stream_keeps_its_llm_alive_and_no_longer(scripted_engine):
    threads = set(threading.enumerate())
    stream = LLM(scripted_engine, num_threads=1).stream(PROMPT, WHOLE)
    gc.collect()
    assert "".join(delta.outputs[0].text for delta in stream) == TEXT
    assert set(threading.enumerate()) <= threads


PRELUDE = f"""
import os, signal, sys, threading, time
import trtstack.executor as trtllm
from trtstack import LLM, SamplingParams

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
engine = sys.argv[1]
forever = SamplingParams(n=32, max_tokens={ENDLESS}, ignore_eos=True)
requests = [trtllm.Request([1], {ENDLESS})] * 32

def press_ctrl_c_soon():
    main = threading.main_thread().ident
    threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT)).start()

def forever_in_a_daemon(work):
    def repeat():
        while True:
            work()
    threading.Thread(target=repeat, daemon=True).start()
"""


def run_program(engine, body):
    command = [sys.executable, "-c", PRELUDE + body, engine]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    "body",
    [
        "llm = LLM(engine); press_ctrl_c_soon(); llm.generate('a', forever)",
        "with LLM(engine) as llm: press_ctrl_c_soon(); list(llm.stream('a', forever))",
        "executor = trtllm.Executor(engine); press_ctrl_c_soon(); executor.await_responses()",
        "with trtllm.Executor(engine) as e: e.enqueue_requests(requests); press_ctrl_c_soon()",
    ],
    ids=["generate", "stream", "await_responses", "shutdown"],
)
def test_ctrl_c_ends_the_program(scripted_engine, body):
    process = run_program(scripted_engine, body)
    assert process.returncode == -signal.SIGINT
    assert process.stderr.endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize(
    "body",
    [
        "stream = LLM(engine).stream('a', forever); next(stream)",
        "e = trtllm.Executor(engine); e.enqueue_requests(requests)",
        "e = trtllm.Executor(engine); forever_in_a_daemon(e.await_responses)",
    ],
    ids=["open stream", "running requests", "waiting daemon thread"],
)
def test_a_program_exits_without_closing(scripted_engine, body):
    process = run_program(scripted_engine, body)
    assert (process.returncode, process.stderr) == (0, "")


def test_a_forked_child_is_refused_and_can_open_its_own_and_exit(scripted_engine):
    body = """
import asyncio
forever.n = 1
executor = trtllm.Executor(engine, executor_config=trtllm.ExecutorConfig(num_threads=1))
llm = LLM(engine, num_threads=1)
[request_id] = executor.enqueue_requests(requests[:1])
stream, unread = llm.stream('a', forever), llm.stream('a', forever)
loop, deltas = asyncio.new_event_loop(), llm.generate_async('a', forever)
next(stream), next(unread), loop.run_until_complete(anext(deltas))
async def read_on(): await anext(deltas)
if os.fork() == 0:
    signal.alarm(30)
    for call in (
        lambda: executor.enqueue_requests(requests),
        lambda: executor.await_responses(),
        lambda: executor.cancel_request(request_id),
        lambda: list(stream),
        lambda: asyncio.run(read_on()),
        lambda: llm.generate('a'),
        llm.get_stats,
    ):
        try:
            call()
        except RuntimeError as error:
            print(error)
    print(llm.failure())
    [own] = LLM(engine).generate('a', SamplingParams(max_tokens=3))
    sys.exit(len(own.outputs[0].token_ids))
status = os.waitstatus_to_exitcode(os.wait()[1])
next(stream)
sys.exit(status)
"""
    process = run_program(scripted_engine, body)
    assert process.returncode == 3 and "Traceback" not in process.stderr
    assert process.stdout.count("does not survive fork()") == 8
