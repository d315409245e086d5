import pytest

from support.checkpoints import SMOLLM2
from support.scripted_agent import agent_options
from support.server import Server


@pytest.fixture(scope="session")
def smol_engine(engine_for):
    return engine_for(SMOLLM2, qformat="int8")


@pytest.fixture(scope="session")
def smol_server(smol_engine):
    with Server(smol_engine, "--max-seq-len", 512) as server:
        yield server


@pytest.fixture(scope="session")
def smol(smol_server):
    with smol_server.client() as client:
        yield client


@pytest.fixture(scope="session")
def agent_server(engine_with_script):
    """Serves `scripted_agent` to the keys ann and bob. Its `http` is ann's."""
    options = ["--api-key", "ann", "--api-key", "bob", "--max-seq-len", 2048]
    options += ["--response-store-size", "256KiB", "--max-body-size", "64KiB"]
    with Server(engine_with_script(**agent_options()), *options) as server:
        server.http.headers["x-api-key"] = "ann"
        yield server
        assert server.log() == ""


@pytest.fixture(scope="session")
def server(scripted_engine):
    """Serves the model whose words are known."""
    with Server(scripted_engine) as server:
        yield server
        assert server.log() == ""  # no traceback, and no prompt


@pytest.fixture(scope="session")
def client(server):
    with server.client() as client:
        yield client
