"""What nvcc made of the kernels, for each architecture that the back end was built for."""

import json
import re
import subprocess

import pytest

from gpu_check import status
from gpu_check.machine import nvcc_version
from gpu_check.machine_code import cuobjdump, read_kernels

# From sm_90 on, the driver's own kilobyte of each block is counted as static shared memory.
RESERVED_SHARED_BYTES = 1024

MMA_SYNC = {"HMMA", "LDSM", "LDGSTS"}  # mma.sync on 16 bits, ldmatrix, cp.async
FP8_MMA_SYNC = {"QMMA", "LDSM", "LDGSTS"}
WIDENED_FP8_MMA_SYNC = {r"F2FP\.F16\.E4M3", *MMA_SYNC}
WGMMA = {"[HQ]GMMA", "UTMALDG"}  # wgmma, tensor memory accelerator

ALL_CARDS = {80, 89, 90, 100, 120}
HOPPER = {90}

# A pattern in a kernel's mangled name, the architectures that have such kernels, and patterns of
# the instructions that they are built on.
HOT_KERNELS = [
    ("attention_prefill", ALL_CARDS, MMA_SYNC),
    ("attention_wgmma_prefill", HOPPER, WGMMA),
    ("encoder_attention", ALL_CARDS, MMA_SYNC),
    ("attention_decode", ALL_CARDS, MMA_SYNC),
    ("sm80.*weight_only_kernel", ALL_CARDS, MMA_SYNC),
    ("sm90.*weight_only_kernel", HOPPER, {"HG?MMA", "UTMALDG"}),
    ("dense_kernel(?!.*e4m3)", ALL_CARDS - HOPPER, MMA_SYNC),
    ("dense_kernel.*e4m3", {89, 120}, FP8_MMA_SYNC),
    ("dense_kernel.*e4m3", {100}, WIDENED_FP8_MMA_SYNC),
    ("adapter_product", ALL_CARDS, {"HMMA"}),
    ("experts_product", ALL_CARDS, MMA_SYNC),
    ("block_fp8_kernel", HOPPER, {"QGMMA", "UTMALDG"}),
    ("few_rows_kernel", HOPPER, WGMMA),
    ("fused_product", HOPPER, {"[HQ]G?MMA", "UTMALDG", r"FENCE\.VIEW\.ASYNC"}),
    ("cutlass.*device_kernel", HOPPER, WGMMA),
    ("cutlass.*device_kernel", {100}, {"UTC[HQO]MMA", "UTMALDG"}),  # tcgen05
    ("cutlass.*device_kernel", {120}, {"[QO]MMA", "UTMALDG"}),
    ("summarize_segments", ALL_CARDS, {r"LDG\.E\.NA\.128"}),
    ("read_probe", ALL_CARDS, {r"LDG\.E\.NA\.128"}),
    (r"\dmma_probe_kernel", ALL_CARDS - HOPPER, {"HMMA"}),
    ("wgmma_probe_kernel", HOPPER, {"[HQ]GMMA"}),
]


@pytest.fixture(scope="module")
def kernels(real_backend):
    return read_kernels(real_backend)


def test_no_kernel_spills_or_keeps_an_array_in_local_memory(kernels):
    assert [kernel for kernel in kernels if kernel.has("STL") or kernel.has("LDL")] == []


def test_all_shared_memory_is_dynamic(real_backend, kernels):
    # So the size at launch, which the emulator holds to each card's limit, is all there is.
    usages = list(cuobjdump("--dump-resource-usage", real_backend))
    assert len(usages) == len(kernels)
    assert [
        (name, sm)
        for sm, name, text in usages
        if int(re.search(r"SHARED:(\d+)", text)[1]) > (RESERVED_SHARED_BYTES if sm >= 90 else 0)
    ] == []


def test_kernels_that_may_start_early_wait_for_their_predecessor(kernels):
    if not (early := [kernel for kernel in kernels if kernel.sm >= 90]):
        pytest.skip("needs a build for sm_90 or newer")
    assert [kernel for kernel in early if not kernel.has("ACQBULK")] == []


def test_hot_kernels_use_the_intended_instructions(kernels):
    for sm in {kernel.sm for kernel in kernels}:
        hot = [(pattern, wanted) for pattern, cards, wanted in HOT_KERNELS if sm in cards]
        assert hot, f"HOT_KERNELS lacks sm_{sm}"
        for pattern, instructions in hot:
            matching = [k for k in kernels if k.sm == sm and re.search(pattern, k.name)]
            assert matching, f"sm_{sm} has no {pattern}"
            for instruction in instructions:
                assert [k for k in matching if not k.has(instruction)] == [], instruction


def test_ranks_know_every_kernel_that_they_must_load(build_folder):
    program = build_folder / "tests" / "cuda" / "loading" / "count_kernels"
    names = {name for _, name, _ in cuobjdump("--dump-resource-usage", program)}
    assert any("cutlass" in name for name in names)
    assert int(subprocess.check_output([program])) == len(names)


def test_the_manuals_table_is_true_of_this_tree(kernels):
    record = json.loads(status.RECORD.read_text())
    if record and nvcc_version() not in {entry["nvcc"] for entry in record}:
        pytest.skip(f"needs a GPU to have run what nvcc {nvcc_version()} compiles")
    rows, page = status.status_table(record, kernels), status.PAGE.read_text()
    outdated = set(rows.splitlines()) - set(page.splitlines())
    assert not outdated, "run `make hardware-status`"
