import contextlib
import functools

import pytest

from cluster.prompts import FIELDS, answer, cached, worded
from cluster.services import Redis
from support.server import Server


@pytest.fixture(scope="session")
def engine(tiny_llama, engine_for, tmp_path_factory):
    return engine_for(worded(tiny_llama, tmp_path_factory.mktemp("worded")), target="cpu")


@pytest.fixture(scope="session")
def ask(engine):
    """ask(worker or router, prompt) -> cached tokens, once the answer has proved to be the same
    bits as a single cold worker's."""
    with Server(engine, "--no-kv-reuse") as cold:

        @functools.cache
        def expected(prompt):
            reply = cold.complete(prompt, **FIELDS)
            assert cached(reply) == 0
            return answer(reply)

        def check(server, prompt, **fields):
            reply = server.complete(prompt, **FIELDS, **fields)
            assert answer(reply) == expected(prompt)
            return cached(reply)

        yield check


@pytest.fixture
def store():
    with Redis() as server:
        yield server


@pytest.fixture
def workers(engine):
    """workers(flags of one, flags of another, ...) -> servers, started side by side."""
    with contextlib.ExitStack() as stack:

        def start(*flag_lists):
            started = [
                stack.enter_context(Server(engine, *flags, wait=False)) for flags in flag_lists
            ]
            for server in started:
                server.wait_until_ready()
            return started

        yield start
