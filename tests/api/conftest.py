import pytest

from api.executor_helpers import open_executor
from trtstack import LLM


@pytest.fixture(scope="session")
def random_engine(engine_for, tiny_llama):
    """Has no tokenizer and no EOS id."""
    return engine_for(tiny_llama)


@pytest.fixture
def llm(scripted_engine):
    with LLM(scripted_engine, num_threads=1) as llm:
        yield llm


@pytest.fixture
def random_llm(random_engine):
    with LLM(random_engine, num_threads=1) as llm:
        yield llm


@pytest.fixture
def executor(scripted_engine):
    executor = open_executor(scripted_engine)
    yield executor
    executor.shutdown(cancel=True)


@pytest.fixture(autouse=True)
def engine_cache(tmp_path, monkeypatch):
    """Keeps tests out of the user's own cache folder."""
    monkeypatch.setenv("TRTSTACK_CACHE", str(tmp_path / "engine-cache"))
    return tmp_path / "engine-cache"
