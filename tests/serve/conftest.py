import pytest

from api import scripted_model
from support.checkpoints import SMOLLM2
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
def engine_with_script(engine_for, tiny_checkpoint, tmp_path_factory):
    """Takes the optional arguments of `save_scripted_checkpoint`."""

    def build(**options):
        random_llama = tiny_checkpoint("llama", **scripted_model.CONFIG)
        folder = tmp_path_factory.mktemp("script")
        return engine_for(scripted_model.save_scripted_checkpoint(folder, random_llama, **options))

    return build


@pytest.fixture(scope="session")
def scripted_engine(engine_with_script):
    return engine_with_script()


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
