"""These tests run a real Triton, from the environment that scripts/triton-env makes."""

import shutil

import pytest

from triton_server.tritonserver import EXPLICIT, export, running

POOL = ("--kv-cache-tokens", 1 << 19)


@pytest.fixture(scope="session")
def triton(scripted_engine, tmp_path_factory):
    """Three exports in one repository: the default, `all` decoupled, and `unary` with none."""
    folder = tmp_path_factory.mktemp("triton")
    models = folder / "my 'models' $HOME é"
    awkward = shutil.copytree(scripted_engine, folder / 'a "b" \\n\n${é} }')
    export(scripted_engine, models, "--name", "all", "--decoupled", "--llm-api", *POOL)
    flags = ["--no-decoupled", "--no-copy-engine", "--exclude-input-in-output"]
    flags += ["--max-batch-size", 3, "--max-queue-size", 1]
    export(awkward, models, "--name", "unary", *flags, *POOL)
    with running(export(scripted_engine, models, *POOL), folder / "log", *EXPLICIT) as server:
        yield server
    assert server.process.returncode == 0, server.log.read_text()
    assert "Traceback" not in server.log.read_text()
