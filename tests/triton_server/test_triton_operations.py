"""Crashes, hangs, reloads, new versions and shutdown."""

import contextlib
import json
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tritonclient.utils import InferenceServerException

from api.scripted_model import ENDLESS, PROMPT, SCRIPT, TEXT, save_scripted_checkpoint
from triton_server.tritonserver import EXPLICIT, eventually, export, running, text_of

ASK = {"text_input": PROMPT, "max_tokens": 90}
FOREVER = {"text_input": PROMPT, "max_tokens": ENDLESS, "end_id": -1}
EXECUTOR = "trtstack_executor"


@pytest.fixture
def serve(scripted_engine, tmp_path, monkeypatch):
    """serve(Triton's flags, *the export's) -> a context with a Triton of its own."""
    monkeypatch.setenv("TRTSTACK_PYTHON", sys.executable)  # which may have NumPy 2

    def start(server_flags=(), *flags):
        command = export(scripted_engine, tmp_path / "models", *flags)
        return running(command, tmp_path / "log", *server_flags)

    return start


def is_running(process_id):
    return Path(f"/proc/{process_id}").exists()


def test_a_killed_executor_fails_its_requests_and_comes_back(triton):
    model, executor = "all_ensemble", f"all_{EXECUTOR}"
    failures = triton.metric("request_failure", model)
    with triton.stream() as stream:
        stream.send(model, **FOREVER)
        triton.await_metric('"active"', 1, "all_tensorrt_llm")
        os.kill(triton.workers(executor)[-1], signal.SIGKILL)
        with pytest.raises(InferenceServerException, match="killed by signal 9"):
            stream.next()
    assert triton.generate(model, **ASK).json()["text_output"] == PROMPT + TEXT  # it waited
    assert triton.metric("request_failure", model) == failures + 1
    assert f"{executor} has stopped: its process was killed" in triton.log.read_text()


def test_an_engine_runs_until_its_last_model_is_unloaded(triton):
    names = [model["name"] for model in triton.http.post("/v2/repository/index").json()]
    others = [name for name in names if name.startswith("unary_") and EXECUTOR not in name]
    [worker] = triton.workers(f"unary_{EXECUTOR}")
    triton.control("unload", f"unary_{EXECUTOR}")
    eventually(lambda: "is unloaded, but its engine runs on" in triton.log.read_text())
    assert triton.generate("unary_ensemble", **ASK).json()["text_output"] == TEXT
    for name in others:
        triton.control("unload", name)
    eventually(lambda: not is_running(worker))
    triton.await_metric('"max"', None, "unary_tensorrt_llm")

    for name in others:  # the first brings the executor with it
        assert triton.control("load", name).is_success
    assert triton.generate("unary_ensemble", **ASK).json()["text_output"] == TEXT


@pytest.mark.slow
def test_a_frozen_executor_is_replaced_and_its_queue_is_bounded(serve):
    flags = ("--hang-timeout", 5, "--max-batch-size", 1, "--max-queue-size", 0)
    with serve((), *flags) as triton, triton.stream() as stream:
        assert (triton.metric('"waiting"'), triton.metric('request_type="max"')) == (0, 1)
        assert triton.metric('"free"') == triton.metric('kv_cache_block_type="max"') > 0
        inputs = list(triton.inputs("ensemble", {"text_input": [PROMPT]}))
        os.kill(frozen := triton.workers()[0], signal.SIGSTOP)
        for _ in range(70):
            stream.client.async_stream_infer("ensemble", inputs)
        for cause in ["queue is full"] * 4 + ["silent for 5 s"] * 66:
            with pytest.raises(InferenceServerException, match=cause):
                stream.next()
        assert triton.generate(**ASK).is_success and not is_running(frozen)


@pytest.mark.slow
def test_an_executor_that_stops_stepping_is_replaced(serve, tmp_path, monkeypatch):
    """Its results stop coming, while the process lives."""
    (tmp_path / "sitecustomize.py").write_text(
        "import time, trtstack.triton.calls as calls\n"
        "deliver = calls.Calls._deliver\n"
        "calls.Calls._deliver = lambda self, call, *rest: (\n"
        "    time.sleep(999) if call.request_id else deliver(self, call, *rest))\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with serve((), "--hang-timeout", 3) as triton:
        assert "no step has ended for 3 s" in triton.generate(**ASK, id="hang").json()["error"]
        assert triton.generate(**ASK).is_success


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), EXPLICIT])
def test_an_executor_that_cannot_come_back_fails_readiness(serve, tmp_path, flags):
    with serve(flags) as triton:
        shutil.rmtree(tmp_path / "models" / EXECUTOR / "1" / "engine")
        os.kill(triton.workers()[0], signal.SIGKILL)
        eventually(lambda: "has stopped" in triton.log.read_text())
        assert "cannot start" in triton.generate(**ASK).json()["error"]
        if flags:
            eventually(lambda: not triton.is_ready("ensemble") and not triton.is_ready())
        else:
            triton.http.close()
            triton.process.wait(60)
    assert "cannot come back" in triton.log.read_text()


@pytest.mark.slow
def test_a_python_without_trtstack_is_named(serve, monkeypatch):
    monkeypatch.setenv("TRTSTACK_PYTHON", shutil.which("false"))
    with pytest.raises(AssertionError, match="must import trtstack"), serve():
        pass


@pytest.mark.slow
@pytest.mark.parametrize("over_http", [False, True])
def test_sigterm_drains_streams(serve, over_http):
    long = FOREVER | {"max_tokens": 3000, "stream": True}
    with serve() as triton:

        def terminate():
            triton.process.terminate()
            os.kill(triton.workers()[0], signal.SIGTERM)  # as a service manager signals them all

        if over_http:
            with triton.http.stream("POST", "/v2/models/ensemble/generate_stream", json=long) as r:
                events = (json.loads(line[6:]) for line in r.iter_lines() if line)
                next(events)
                terminate()
                assert sum("text_output" in event for event in events) == 2999
        else:
            with triton.stream() as stream:
                stream.send("ensemble", **long)
                stream.next()
                terminate()
                assert len(stream.responses()) == 2999
        triton.http.close()
        assert triton.process.wait(60) == 0 and not is_running(triton.workers()[0])


@pytest.mark.slow
def test_http_streams_lose_nothing_while_their_thread_is_busy(serve):
    """Triton loads a model on the HTTP thread that was asked to."""
    long = FOREVER | {"max_tokens": 4000, "stream": True}
    with serve((*EXPLICIT, "--http-thread-count=1")) as triton:
        (triton.log.with_name("models") / EXECUTOR / "1" / ".keep").touch()
        with triton.http.stream("POST", "/v2/models/ensemble/generate_stream", json=long) as reply:
            assert triton.control("load", EXECUTOR).is_success and len(triton.workers()) == 2
            assert sum("text_output" in line for line in reply.iter_lines()) == 4000


@pytest.mark.slow
def test_the_worker_ends_with_a_killed_triton(serve):
    with serve() as triton:
        status = Path(f"/proc/{triton.workers()[0]}/status")
        triton.process.kill()

        def has_ended():
            with contextlib.suppress(OSError):
                return "zombie" in status.read_text()
            return True

        eventually(has_ended)


@pytest.mark.slow
def test_reloads_and_new_versions_lose_no_request(
    serve, engine_for, scripted_checkpoint, scripted_engine, tmp_path
):
    script = [*SCRIPT[2::-1], SCRIPT[-1]]
    other = engine_for(save_scripted_checkpoint(tmp_path / "other", scripted_checkpoint, script))
    done, models = threading.Event(), tmp_path / "models"

    def keep_asking():
        answers = set()
        while not done.wait(0.01):
            answers.add(triton.generate(**ASK).json()["text_output"].removeprefix(PROMPT))
        return answers

    with serve(EXPLICIT) as triton, triton.stream() as stream, ThreadPoolExecutor() as pool:
        stream.send("ensemble", **FOREVER, stream=True)
        results, asking = [stream.next()], pool.submit(keep_asking)
        try:
            for engine, flags, text in [
                (other, ["--model-version", 2], "cba"),
                (scripted_engine, [], TEXT),
            ]:
                export(engine, models, *flags)
                (models / "ensemble" / "1" / ".keep").touch()  # so that it is reloaded too
                assert all(
                    triton.control("load", name).is_success for name in (EXECUTOR, "ensemble")
                )
                assert triton.generate(**ASK).json()["text_output"] == PROMPT + text
        finally:
            done.set()
        assert asking.result() == {TEXT, "cba"}
        results += stream.received() + [
            stream.next() for _ in SCRIPT
        ]  # still from the first engine
        assert text_of(results).count(TEXT[:26]) >= len(results) // len(SCRIPT)
        stream.client.stop_stream(cancel_requests=True)
        eventually(lambda: list(map(is_running, triton.workers())) == [False, False, True])
        assert triton.metric('"active",version="2"') == 0 and triton.is_ready()
