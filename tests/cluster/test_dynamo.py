"""Workers behind Dynamo's real front end and KV-aware router. Dynamo may listen on every interface,
so this file runs itself in a network namespace that has only loopback."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from cluster.prompts import BLOCK, cached
from cluster.services import ISOLATED
from support.checkpoints import SMOLLM2
from support.server import MODEL, Server

DYNAMO = Path(__file__).parents[2] / "build" / "dynamo"
WORDS = "sun rain wind snow river stone field cloud night light tree bird".split()  # noqa: SIM905
CHATS, TURNS = 10, 4
PATIENCE = 120

pytestmark = pytest.mark.slow


def test_a_fleet(tiny_checkpoint, engine_for, tmp_path):
    if not DYNAMO.is_dir():
        pytest.skip("Dynamo is not installed: `make test-full` does that")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 8192}
    model = tiny_checkpoint("llama", vocab_size=49152, eos_token_id=2, **sizes)
    engine = engine_for(model, qformat="int8", tokenizer=SMOLLM2)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run(
        [*ISOLATED, sys.executable, __file__, engine, tmp_path], env=environment, check=True
    )


class Fleet(contextlib.ExitStack):
    def __init__(self, engine, folder):
        super().__init__()
        self._folder = folder
        self._environment = os.environ | {
            "PYTHONPATH": str(DYNAMO),
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": str(folder / "discovery"),
            "DYN_TCP_RESPONSE_STREAM_HOST": "127.0.0.1",
            "DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": "0",
            "NO_COLOR": "1",
            "HF_HUB_OFFLINE": "1",
            "HOME": str(folder),
            "TRTSTACK_CACHE": str(folder / "cache"),
        }
        self.http = httpx.Client(
            base_url="http://127.0.0.1:8000", timeout=PATIENCE, trust_env=False
        )
        self._worker = ["trtstack", "dynamo", engine, "--threads=1", "--served-model-name", MODEL]
        self._worker.append(f"--drain-timeout={PATIENCE}")

    def start(self):
        routing = ["--router-mode=kv", "--migration-limit=3", "--router-min-initial-workers=2"]
        self._run("front", ["dynamo.frontend", "--http-host=127.0.0.1", *routing])
        self.workers = {
            port: self._run(port, self._worker, DYN_SYSTEM_PORT=str(port)) for port in (8081, 8082)
        }
        wait_for(lambda: self.post("completions", prompt="a", max_tokens=1).status_code == 200)

    def add_worker(self, *flags):
        return self._run("added", [*self._worker, *flags])

    def _run(self, name, words, **variables):
        log = self.enter_context((self._folder / f"{name}.log").open("w"))
        command, environment = [sys.executable, "-m", *words], self._environment | variables
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def post(self, route, **fields):
        return self.http.post(f"/v1/{route}", json={"model": MODEL, **fields})

    def chat(self, **fields):
        response = self.post("chat/completions", **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def metric(self, port, name, **labels):
        text = self.http.get(f"http://127.0.0.1:{port}/metrics").text
        families = text_string_to_metric_families(text)
        samples = [sample for family in families for sample in family.samples]
        [value] = (
            s.value
            for s in samples
            if s.name == f"vllm:{name}" and labels.items() <= s.labels.items()
        )
        return value

    def aborts(self, port):
        return self.metric(port, "request_success_total", finished_reason="abort")


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx.ConnectError):
            if condition():
                return
        time.sleep(0.2)
    raise TimeoutError


def said(draw, words):
    return {"role": "user", "content": " ".join(draw.choices(WORDS, k=words))}


def answers(reply):
    return sorted(
        (c["index"], c["message"]["content"], c["finish_reason"]) for c in reply["choices"]
    )


def check_answer(fleet, lone, **fields):
    reply, expected = (
        fleet.chat(**fields),
        lone.http.post("/v1/chat/completions", json=fields).json(),
    )
    assert answers(reply) == answers(expected), (answers(reply), answers(expected))
    assert reply["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]
    return reply, expected


def check_options(fleet, lone):
    plain = {"messages": [said(random.Random(0), 70)], "max_tokens": 12, "temperature": 0}
    [(_, text, _)] = answers(check_answer(fleet, lone, **plain)[0])
    for fields in [
        {"temperature": 0.9, "top_p": 0.8, "seed": 5, "presence_penalty": 0.5},
        {"stop": [text[len(text) // 2 :][:3]]},
        {"guided_regex": "(yes|no), [0-9]{3}"},
    ]:
        check_answer(fleet, lone, **plain | fields)
    replies = check_answer(fleet, lone, **plain, logprobs=True, top_logprobs=2)
    ours, theirs = (
        [
            score["logprob"]
            for token in reply["choices"][0]["logprobs"]["content"]
            for score in (token, *token["top_logprobs"])
        ]
        for reply in replies
    )
    assert ours == pytest.approx(theirs, rel=1e-6)

    salted = [cached(fleet.chat(**plain, nvext={"cache_salt": salt})) > 0 for salt in "abab"]
    assert salted == [False, False, True, True]
    refusal = fleet.post("chat/completions", **plain | {"n": 2, "temperature": 1})
    assert refusal.status_code == 400 and "n is not supported" in refusal.text, refusal.text


def check_routing(fleet, lone):
    """Only the worker that ran a chat's last turn has all of that turn's prompt."""
    draw = random.Random(1)
    chats = [[said(draw, 200)] for _ in range(CHATS)]
    lengths, hits = [0] * CHATS, []

    def take_turn(index):
        fields = {"max_tokens": 8, "temperature": 0}
        reply, _ = check_answer(fleet, lone, messages=chats[index], **fields)
        if lengths[index]:
            hits.append(cached(reply) >= lengths[index] // BLOCK * BLOCK - BLOCK)
        lengths[index] = reply["usage"]["prompt_tokens"]
        answer = {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}
        chats[index] += [answer, said(random.Random(lengths[index] * CHATS + index), 80)]

    # Later turns come one at a time: the router would give up a prefix for a less busy worker.
    for turn in range(TURNS):
        with ThreadPoolExecutor(1 if turn else 2) as users:
            list(users.map(take_turn, draw.sample(range(CHATS), CHATS)))
    print(f"{sum(hits)} of {len(hits)} later turns found their prefix")
    assert sum(hits) >= 0.9 * CHATS * (TURNS - 1)
    for port in fleet.workers:  # or else every turn would be a hit, whatever the router knew
        wait_for(lambda port=port: fleet.metric(port, "prompt_tokens_total") > max(lengths) * 2)


@contextlib.contextmanager
def long_stream(fleet, max_tokens):
    """Gives its events, and the port of the worker that runs it."""
    body = {"model": MODEL, "prompt": "a", "max_tokens": max_tokens, "ignore_eos": True}
    with fleet.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        events = (line[6:] for line in response.iter_lines() if line.startswith("data: {"))
        next(events)
        wait_for(lambda: any(running(fleet).values()))
        yield events, max(fleet.workers, key=running(fleet).get)


def running(fleet):
    return {port: fleet.metric(port, "num_requests_running") for port in fleet.workers}


def check_leaving(fleet, lone):
    aborts = {port: fleet.aborts(port) for port in fleet.workers}
    with long_stream(fleet, 8000) as (_, port):
        pass
    wait_for(lambda: fleet.aborts(port) == aborts[port] + 1)
    wait_for(lambda: not any(running(fleet).values()))

    with long_stream(fleet, 3000) as (events, port):
        fleet.workers.pop(port).kill()
        for seed in range(8):
            messages = [said(random.Random(seed), 50)]
            check_answer(fleet, lone, messages=messages, max_tokens=4, temperature=0)
        assert json.loads(list(events)[-1])["choices"][0]["finish_reason"] == "length"

    hanging, draw = fleet.add_worker("--step-timeout=1e-9"), random.Random(2)

    def has_left():
        fleet.chat(messages=[said(draw, 50)], max_tokens=300, ignore_eos=True)
        return hanging.poll() is not None

    wait_for(has_left)
    assert hanging.returncode == 1

    wait_for(lambda: not any(running(fleet).values()))
    with long_stream(fleet, 3000) as (events, port):
        fleet.workers[port].send_signal(signal.SIGTERM)
        assert json.loads(list(events)[-1])["choices"][0]["finish_reason"] == "length"
    assert fleet.workers[port].wait(PATIENCE) == 0


def main(engine, folder):
    with Fleet(engine, folder) as fleet:
        try:
            with Server(engine, "--no-kv-reuse") as lone:
                fleet.start()
                for check in (check_options, check_routing, check_leaving):
                    check(fleet, lone)
        except BaseException:
            for log in folder.glob("*.log"):
                print(log.name, log.read_text()[-3000:], sep="\n")
            raise


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
