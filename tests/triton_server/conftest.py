"""These tests run in the environment that `make test-triton` makes."""

import contextlib
import io

import pytest

from triton_server.tritonserver import running
from trtstack.cli import main


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    """serve(engine, *flags of `trtstack triton`, server_flags=()) -> a context with a Triton."""

    def start(engine, *flags, server_flags=()):
        folder = tmp_path_factory.mktemp("triton")
        arguments = ["triton", engine, "-o", folder / "models", "--threads", 1, *flags]
        with contextlib.redirect_stdout(io.StringIO()) as command, pytest.raises(SystemExit) as end:
            main(list(map(str, arguments)))
        assert end.value.code == 0
        return running(command.getvalue(), folder / "log", *server_flags)

    return start


@pytest.fixture(scope="session")
def triton(serve, scripted_engine):
    with serve(scripted_engine, "--kv-cache-tokens", 1 << 19) as server:
        yield server
    assert server.process.returncode == 0, server.log.read_text()
