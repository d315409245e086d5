"""Checkpoints and engines, each made once a session. Copy one before changing it."""

import json
import shutil

import pytest

from support.checkpoints import save_tiny_checkpoint
from trtstack.cli import main
from trtstack_builder import BuildOptions, build_engine


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """tiny_checkpoint("llama" or "gpt2", dtype=..., max_shard_size=..., **config) -> folder."""
    saved = {}

    def get(family, **settings):
        key = json.dumps([family, settings], sort_keys=True)
        if key not in saved:
            saved[key] = save_tiny_checkpoint(tmp_path_factory.mktemp(family), family, **settings)
        return saved[key]

    return get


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
