"""Installs as a user makes them: in a new environment, outside the checkout, with no nvcc."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from docs.pages import install_commands
from support.checkpoints import SMOLLM2
from support.driver import driver_environment

ROOT = Path(__file__).parents[1]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def is_for_cuda(folder):
    return shutil.which("nvcc", path=folder) and not shutil.which("c++", path=folder)


class Environment:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
        folders = [folder / "env/bin", *os.get_exec_path()]
        self.path = os.pathsep.join(str(f) for f in folders if not is_for_cuda(f))

    def run(self, *command, status=0, **variables):
        """What the command printed, on both streams."""
        env = os.environ | {"PATH": self.path} | variables
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """`build` makes it from the sdist, so a file that the sdist lacks fails here."""
    tools = Environment(tmp_path_factory.mktemp("wheel"))
    tools.run("pip", "install", "build")
    tools.run("python", "-m", "build", ROOT, "--outdir", ".")
    return next(tools.folder.glob("trtstack-*.whl"))


@pytest.mark.parametrize(("source", "numpy"), [("git", "numpy"), ("wheel", "numpy<2")])
def test_a_clean_install_builds_and_answers(source, numpy, request, tmp_path):
    user = Environment(tmp_path)
    package = f"git+{ROOT.as_uri()}" if source == "git" else request.getfixturevalue("wheel")
    user.run("pip", "install", package, numpy)
    assert int(user.run("du", "-sb", "env").split()[0]) < 350e6

    user.run("trtstack", "build", SMOLLM2, "-o", "engine", "--qformat", "int8")
    no_hub = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "no-downloads")}
    question = "What is the capital of France?"
    assert "Paris" in user.run("trtstack", "run", "engine", question, **no_hub)

    for extra, command in [
        ("serve", "serve engine --port 0"),
        ("bench", "bench engine --sweep --slo-ttft 100 --plot curve.svg"),
    ]:
        assert f"pip install '.[{extra}]'" in user.run("trtstack", *command.split(), status=1)


def test_the_manuals_install_commands(tmp_path):
    user = Environment(tmp_path)
    user.run("git", "clone", ROOT, "clone")
    script = " && ".join(["cd clone", *install_commands(), "trtstack doctor"])
    assert "blue" in user.run("bash", "-c", script)  # `make demo` asks why the sky is


@pytest.mark.parametrize("extra", ["bench", "serve"])
def test_an_extra_is_enough_for_its_feature(extra, wheel, tmp_path):
    modules = {
        "bench": "trtstack.bench.server_client, trtstack.bench.plot",
        "serve": "trtstack.serve.listener, llguidance",
    }
    user = Environment(tmp_path)
    user.run("pip", "install", f"{wheel}[{extra}]")
    user.run("python", "-c", f"import {modules[extra]}")


def without_toolkit(*command):
    """In a mount namespace of its own, where every nvcc and every toolkit's folder is empty."""
    compilers = {Path(folder, "nvcc").resolve() for folder in os.get_exec_path()}
    toolkits = {folder.resolve() for folder in Path("/usr/local").glob("cuda*")}
    mounts = [
        *(["mount", "--bind", os.devnull, str(nvcc)] for nvcc in compilers if nvcc.is_file()),
        *(["mount", "-t", "tmpfs", "none", str(folder)] for folder in toolkits),
    ]
    script = " && ".join([*map(shlex.join, mounts), 'exec "$@"'])
    return "unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *command


@pytest.mark.timeout(3600)
@pytest.mark.skipif(not shutil.which("nvcc"), reason="the driver's stand-in needs CUDA's cuda.h")
def test_pip_alone_compiles_the_cuda_back_end(tmp_path):
    (old := tmp_path / "old").mkdir()
    cuda12, cuda13 = driver_environment(old, 12040, 90), driver_environment(tmp_path, 13000, 90)
    user = Environment(tmp_path)
    user.run(*without_toolkit("sh", "-c", "! nvcc --version && ! test -e /usr/local/cuda/include"))
    install = without_toolkit(
        *("pip", "install", f"git+{ROOT.as_uri()}", "-Ccmake.define.TRTSTACK_CUDA=ON"),
        "-Ccmake.define.TRTSTACK_CUDA_ARCHITECTURES=native",
    )

    refusal = user.run(*install, status=1, **cuda12)
    assert "supports CUDA 12.4 and there is no nvcc: update the driver" in refusal
    assert "Traceback" not in refusal

    user.run(*install, **cuda13)
    assert int(user.run("du", "-sb", "env").split()[0]) < 400e6  # the compiler is not kept
    report = json.loads(user.run(*without_toolkit("trtstack", "doctor", "--json"), **cuda13))
    assert report["cuda_backend_compiled_for"] == "CUDA 13.0, for 90a-real"
    assert report["auto_target"] == "cuda" and report["targets"]["cuda"]["can_run"]
    assert b"V13.0.88" in Path(report["cuda_backend"]).read_bytes()  # ptxas signs its work
    mismatch = user.run("trtstack", "doctor", status=1, **cuda12)
    assert "supports CUDA 12.4 and trtstack was compiled for 13.0" in mismatch
