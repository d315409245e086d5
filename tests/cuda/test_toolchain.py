"""What an install decides on described machines. tests/test_install.py makes a real one."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.driver import driver_environment
from trtstack_machine.gpu import Gpu, Probe

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "cmake" / "cuda_toolchain.py"
ON = {"TRTSTACK_CUDA": "ON"}

specification = importlib.util.spec_from_file_location("cuda_toolchain", SCRIPT)
toolchain = importlib.util.module_from_spec(specification)
specification.loader.exec_module(toolchain)


@pytest.fixture(scope="module")
def nvcc():
    return toolchain.read_nvcc(shutil.which("nvcc"))


@pytest.fixture
def machine(monkeypatch, nvcc):
    """machine(the driver's version, each card's sm, nvccs=each installed one's version)"""
    for name in ("CUDACXX", "CUDAToolkit_ROOT"):
        monkeypatch.delenv(name, raising=False)

    def describe(driver, *sms, nvccs=((13, 0),)):
        probe = Probe(tuple(Gpu("a card", sm, 2**34) for sm in sms), driver_version=driver)
        installed = [toolchain.Nvcc(f"/{a}.{b}/nvcc", (a, b), nvcc.sms) for a, b in nvccs]
        monkeypatch.setattr(toolchain, "probe_whole_machine", lambda: probe)
        monkeypatch.setattr(toolchain, "installed_nvccs", lambda: installed)

    return describe


@pytest.mark.parametrize("options", [{}, ON], ids=["AUTO", "ON"])
@pytest.mark.parametrize(
    ("driver", "nvccs", "chosen"),
    [
        (13000, [], None),
        (13020, [(12, 4)], None),
        (13000, [(11, 5), (12, 8)], "/12.8/nvcc"),
        (13000, [(13, 2)], "/13.2/nvcc"),
        (12020, [(13, 0), (12, 9)], "/12.9/nvcc"),
    ],
)
def test_the_wheels_are_fetched_unless_an_nvcc_suits(driver, nvccs, chosen, options, machine):
    machine(driver, 89, nvccs=nvccs)
    required = toolchain.build_requirements(options)
    assert "cmake>=3.25.2" in required
    assert ("nvidia-cuda-nvcc==13.0.88" in required) == (chosen is None)
    assert chosen is None or toolchain.configuration(options)["nvcc"] == chosen


@pytest.mark.parametrize(
    ("driver", "nvccs", "line"),
    [
        (12040, [], "12.4 and there is no nvcc: update the driver .*, or install the CUDA 12.8"),
        (12040, [(12, 4)], "12.4 and /12.4/nvcc is CUDA 12.4: update"),
        (12080, [(13, 0)], "12.8 and /13.0/nvcc is CUDA 13.0: update"),
        (11080, [(12, 8)], "11.8 and .*: update the driver to release 580 or newer$"),
    ],
)
def test_a_driver_that_no_nvcc_suits_stops_only_an_install_that_insists(
    driver, nvccs, line, machine
):
    machine(driver, 89, nvccs=nvccs)
    with pytest.raises(toolchain.ToolchainError, match=line):
        toolchain.build_requirements(ON)
    assert toolchain.build_requirements({}) == []
    assert re.search(line, toolchain.configuration({})["why_not"])


@pytest.mark.parametrize("described", [(None,), (13000,), (13000, 75)])
def test_with_no_usable_gpu_it_is_compiled_only_on_request(described, machine):
    machine(*described, nvccs=[])
    assert toolchain.build_requirements({}) == [] and "nvcc" not in toolchain.configuration({})
    assert "nvidia-cuda-nvcc==13.0.88" in toolchain.build_requirements(ON)
    assert toolchain.build_requirements({"TRTSTACK_CUDA": "OFF"}) == []


def test_a_named_nvcc_is_taken_whatever_the_driver(machine, nvcc, monkeypatch):
    machine(11080, 89, nvccs=[])
    monkeypatch.setenv("CUDACXX", nvcc.path)
    assert toolchain.configuration(ON)["nvcc"] == nvcc.path
    with pytest.raises(toolchain.ToolchainError, match="/absent/nvcc was named"):
        toolchain.configuration(ON | {"CMAKE_CUDA_COMPILER": "/absent/nvcc"})


@pytest.mark.parametrize(
    ("sms", "architectures"),
    [
        ((86, 80, 75), "80-real"),
        ((87,), "87-real"),  # Jetson Orin
        ((89, 90), "89-real;90a-real"),
        ((103,), "100-real"),
        ((110,), "110-real"),  # Jetson Thor
        ((121,), "120-real"),  # DGX Spark
        ((990,), r"\d+-virtual"),
    ],
)
def test_auto_compiles_for_the_cards_present(sms, architectures, machine, nvcc):
    if nvcc.version < (13, 0) and sms == (110,):
        pytest.skip("CUDA 13 brought sm_110")
    machine(13000, *sms)
    assert re.fullmatch(architectures, toolchain.configuration({})["architectures"])


@pytest.mark.parametrize(
    ("processor", "served"),
    [("x86_64", "{80,86},{88,90},{100,9998}"), ("aarch64", "{80,90},{100,9998}")],
)
def test_on_compiles_for_every_card(processor, served, machine, monkeypatch):
    machine(13000, 89)
    monkeypatch.setattr(toolchain.platform, "machine", lambda: processor)
    assert toolchain.configuration(ON)["served_sms"] == served


@pytest.mark.parametrize(
    ("architecture", "served"),
    [
        ("80-real", [80, 86]),
        ("80", [80, 86, 87]),
        ("87-real", [87]),
        ("89", [89]),
        ("90a", [90]),
        ("100f", [100, 103]),
        ("100", [100, 103, 110, 120, 121]),
        ("120-real", [120, 121]),
    ],
)
def test_the_cards_that_an_architecture_serves(architecture, served):
    cards = (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
    assert [sm for sm in cards if sm in toolchain.sms_served_by(architecture)] == served


@pytest.mark.parametrize("asked", ["75", "all", "sm_89", "native"])
def test_architectures_that_cannot_be_compiled_are_named(asked, machine):
    machine(None)
    with pytest.raises(toolchain.ToolchainError, match=f"TRTSTACK_CUDA_ARCHITECTURES .*{asked}"):
        toolchain.configuration(ON | {"TRTSTACK_CUDA_ARCHITECTURES": asked})


def test_cards_are_read_from_the_driver(tmp_path):
    """Those hidden from this shell count for an install, and not for doctor."""

    def run(*arguments, **variables):
        done = subprocess.run(
            [sys.executable, *arguments], env=env | variables, stdout=subprocess.PIPE
        )
        return json.loads(done.stdout)

    env = os.environ | driver_environment(tmp_path, 13010, 89, 121)
    env.pop("CUDA_VISIBLE_DEVICES", None)
    assert run(SCRIPT, CUDA_VISIBLE_DEVICES="")["architectures"] == "120-real;89-real"
    report = run("-m", "trtstack", "doctor", "--json")
    assert report["driver_cuda"] == "13.1"
    assert report["gpus"][1] == {"name": "Card 1", "sm": 121, "memory_bytes": 121 << 30}
    report = run("-m", "trtstack", "doctor", "--json", CUDA_VISIBLE_DEVICES="")
    assert "no CUDA-capable device is detected" in report["targets"]["cuda"]["missing"][0]
