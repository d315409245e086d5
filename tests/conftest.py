"""Checkpoints and engines, each made once a session. Copy one before changing it."""

import functools
import json
import os
import shutil

import pytest

from api import scripted_model
from heads.checks import write_fixture
from support import retrievers
from support.checkpoints import save_tiny_checkpoint
from trtstack.cli import main
from trtstack_builder import BuildOptions, build_engine


def pytest_configure():
    # On the emulator, each new engine's first start would take longer than its test.
    os.environ["TRTSTACK_SKIP_SELF_TEST"] = "1"


@pytest.fixture(autouse=True)
def first_starts_are_checked_on_a_gpu(request, monkeypatch):
    if request.node.get_closest_marker("gpu"):
        monkeypatch.delenv("TRTSTACK_SKIP_SELF_TEST")


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """tiny_checkpoint(family, dtype=..., max_shard_size=..., **config) -> folder."""
    saved = {}

    def get(family, **settings):
        key = json.dumps([family, settings], sort_keys=True)
        if key not in saved:
            saved[key] = save_tiny_checkpoint(tmp_path_factory.mktemp(family), family, **settings)
        return saved[key]

    return get


@pytest.fixture(scope="session")
def tiny_retriever(tmp_path_factory):
    """tiny_retriever("embedder" or "reranker", the arguments of its save_ function) -> folder."""

    @functools.cache
    def get(kind, *arguments, **settings):
        save = getattr(retrievers, f"save_{kind}")
        return save(tmp_path_factory.mktemp(kind), *arguments, **settings)

    return get


@pytest.fixture(scope="session")
def seeing_checkpoint(tmp_path_factory):
    """seeing_checkpoint(name) -> a tiny one of `support.vision.MODELS`, with its processor."""
    from support.vision import save_seeing_checkpoint

    return functools.cache(lambda name: save_seeing_checkpoint(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def tiny_llama(tiny_checkpoint):
    return tiny_checkpoint("llama")


@pytest.fixture(scope="session")
def tiny_gpt2(tiny_checkpoint):
    return tiny_checkpoint("gpt2")


@pytest.fixture(scope="session")
def engine_for(tmp_path_factory):
    """engine_for(hub name or folder, **BuildOptions' fields) -> engine directory."""
    root, built = tmp_path_factory.mktemp("engines"), {}

    def get(model, **options):
        key = (str(model), BuildOptions(**options))
        if key not in built:
            built[key] = build_engine(model, root / str(len(built)), key[1]).path
        return built[key]

    yield get
    shutil.rmtree(root)  # pytest would keep gigabytes from each of its last three runs


@pytest.fixture(scope="session")
def checkpoint_with_script(tmp_path_factory, tiny_checkpoint):
    """Takes the optional arguments of `save_scripted_checkpoint`."""

    def save(**options):
        random_llama = tiny_checkpoint("llama", **scripted_model.CONFIG)
        folder = tmp_path_factory.mktemp("script")
        return scripted_model.save_scripted_checkpoint(folder, random_llama, **options)

    return save


@pytest.fixture(scope="session")
def engine_with_script(engine_for, checkpoint_with_script):
    return lambda **options: engine_for(checkpoint_with_script(**options))


@pytest.fixture(scope="session")
def scripted_checkpoint(checkpoint_with_script):
    return checkpoint_with_script()


@pytest.fixture(scope="session")
def scripted_engine(engine_for, scripted_checkpoint):
    return engine_for(scripted_checkpoint)


@pytest.fixture
def copy_of(tmp_path):
    """copy_of(folder) -> a copy that the test may change."""
    return lambda folder: shutil.copytree(folder, tmp_path / f"copy-of-{folder.name}")


@pytest.fixture
def trtstack(capsys):
    """trtstack(*arguments) -> (exit status, stdout, stderr)."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def head_folders(tmp_path_factory):
    """head_folders(name in tests/heads/fixtures) -> the model, and options that add its head."""
    root = tmp_path_factory.mktemp("heads")
    return functools.cache(lambda name: write_fixture(name, root))


@pytest.fixture(scope="session")
def head_engine(head_folders, engine_for):
    """head_engine(that name, with_head=True, **BuildOptions' fields) -> engine directory."""

    def get(name, with_head=True, **options):
        model, head = head_folders(name)
        return engine_for(model, **options, **(head if with_head else {}))

    return get
