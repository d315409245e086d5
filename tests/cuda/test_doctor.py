"""What `doctor` says of the real back end and NCCL, on machines that it is told of."""

import json
import re

import nvidia.nccl
import pytest

from trtstack_machine import gpu


@pytest.fixture
def doctor(real_backend, trtstack, monkeypatch, tmp_path):
    """doctor(the driver's version, the card's sm) -> the report. tmp_path is site-packages."""
    (package := tmp_path / "trtstack").mkdir()
    (package / real_backend.name).symlink_to(real_backend)
    monkeypatch.setenv("TRTSTACK_BACKEND_PATH", str(package))
    monkeypatch.delenv("TRTSTACK_NCCL_LIBRARY", raising=False)

    def examine(driver, sm):
        probe = gpu.Probe((gpu.Gpu("a card", sm, 2**34),), driver_version=driver)
        monkeypatch.setattr(gpu, "probe_gpus", lambda: probe)
        status, out, _ = trtstack("doctor", "--json")
        report = json.loads(out)
        assert status == (0 if report["targets"]["cuda"]["can_run"] else 1)
        return report

    return examine


@pytest.fixture
def compiled_sm(real_backend):
    """One that ptxas says it has compiled for."""
    return int(re.search(rb"-arch sm_(\d+)", real_backend.read_bytes())[1])


def test_a_driver_older_than_the_runtime_is_named(doctor, compiled_sm):
    major = int(doctor(None, compiled_sm)["cuda_backend_compiled_for"][5:7])
    assert doctor(1000 * major, compiled_sm)["targets"]["cuda"]["can_run"]
    (problem,) = doctor(1000 * major - 960, compiled_sm)["targets"]["cuda"]["missing"]
    assert f"supports CUDA {major - 1}.4 and trtstack was compiled for {major}." in problem


def test_a_card_with_no_code_is_named(doctor):
    (problem,) = doctor(13000, 95)["targets"]["cuda"]["missing"]  # no architecture covers it
    assert re.match(r"the GPU is sm_95 and trtstack was compiled for \d+.*Reinstall it", problem)


@pytest.mark.parametrize(
    ("wheels", "driver", "problem"),
    [
        ([13], 13000, None),
        ([12], 13000, None),
        ([12], 12040, None),
        ([13], 12040, "supports 12.4: .* then `pip install nvidia-nccl-cu12`"),
        ([12, 13], 12040, "overwritten each other: .* nvidia-nccl-cu12$"),
    ],
)
def test_nccl_must_suit_the_driver(wheels, driver, problem, doctor, compiled_sm, tmp_path):
    (tmp_path / "nvidia").mkdir()
    (tmp_path / "nvidia" / "nccl").symlink_to(next(iter(nvidia.nccl.__path__)))
    for major in wheels:
        (folder := tmp_path / f"nvidia_nccl_cu{major}-2.27.5.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: nvidia-nccl-cu{major}\n")
    report = doctor(driver, compiled_sm)
    assert report["nccl"].startswith("2.")
    assert re.search(problem, report["nccl_problem"]) if problem else not report["nccl_problem"]
