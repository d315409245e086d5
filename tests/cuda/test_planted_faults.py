"""The kernels' tests, which are the same on a card, fail when a kernel is wrong."""

import re
import subprocess

import pytest

from support.planted_faults import FAULTS, KERNEL_FAULTS, ROOT, build_with_fault

RACE = "no barrier"
ATTENTION = ("attention_test", "every head size and cache type")
PRODUCTS = ("weight_only_gemm_test", "int4 is right for each group size*")
NORMS = ("row_ops_test", "norms match float64*")
DRAWS = ("sampling_test", "draws and cuts match the reference")

# A fault -> the test program, its case, and a pattern of the complaint.
CAUGHT_BY = {
    "attention_mask": (*ATTENTION, r"whole\.error\(\) < tolerance"),
    "attention_scale": (*ATTENTION, r"whole\.error\(\) < tolerance"),
    "attention_fragments": (*ATTENTION, r"whole\.error\(\) < tolerance"),
    "attention_barrier": (*ATTENTION, RACE),
    "fp8_cache_scale": (*ATTENTION, r"(?s)whole\.error\(\) < tolerance.*fp8 true"),
    "product_scale": (*PRODUCTS, r"error_of\(all\) <"),
    "product_fragments": (*PRODUCTS, r"error_of\(all\) <"),
    "product_barrier": (*PRODUCTS, RACE),
    "norm_barrier": (*NORMS, RACE),
    "fp8_input_scale": (*NORMS, "== expected_scales"),
    "sampler": (*DRAWS, r"tokens\(\) == expected"),
    "sampler_temperature": (*DRAWS, r"tokens\(\) == expected"),
}
QUICK = ("norm_barrier",)  # the others take longer to compile


def test_every_fault_fits_the_sources_and_is_tried():
    assert CAUGHT_BY.keys() == KERNEL_FAULTS.keys()
    for fault in FAULTS.values():
        assert fault.planted() != (ROOT / fault.file).read_text()


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in CAUGHT_BY]
)
def test_a_kernel_test_catches(name, build_folder, tmp_path):
    test, case, complaint = CAUGHT_BY[name]
    program = build_with_fault(name, build_folder, f"{test}_emulated", tmp_path / test)
    command = [program, f"--test-case={case}", "--abort-after=1"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and re.search(complaint, done.stdout), done.stdout + done.stderr
