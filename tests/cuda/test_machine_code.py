"""What nvcc made of the kernels, for each architecture that the back end was built for."""

import os
import re
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

import pytest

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
    ("attention_decode", ALL_CARDS, MMA_SYNC),
    ("sm80.*weight_only_kernel", ALL_CARDS - HOPPER, MMA_SYNC),
    ("sm90.*weight_only_kernel", HOPPER, {"HG?MMA", "UTMALDG"}),
    ("dense_kernel(?!.*e4m3)", ALL_CARDS - HOPPER, MMA_SYNC),
    ("dense_kernel.*e4m3", {89, 120}, FP8_MMA_SYNC),
    ("dense_kernel.*e4m3", {100}, WIDENED_FP8_MMA_SYNC),
    ("experts_product", ALL_CARDS, MMA_SYNC),
    ("few_rows_kernel", HOPPER, WGMMA),
    ("cutlass.*device_kernel", HOPPER, WGMMA),
    ("summarize_segments", ALL_CARDS, {r"LDG\.E\.NA\.128"}),
    ("read_probe", ALL_CARDS, {r"LDG\.E\.NA\.128"}),
    (r"\dmma_probe_kernel", ALL_CARDS - HOPPER, {"HMMA"}),
    ("wgmma_probe_kernel", HOPPER, {"[HQ]GMMA"}),
]


@dataclass
class Kernel:
    name: str
    sm: int
    resources: dict[str, int] = field(default_factory=dict)
    opcodes: set[str] = field(default_factory=set)

    def has(self, instruction):
        return any(re.match(instruction + r"\b", opcode) for opcode in self.opcodes)

    def __repr__(self):
        return f"{self.name} (sm_{self.sm})"


def cuobjdump(option, library):
    """Yields (sm, mangled name, text) for each kernel."""
    wheel_tools = Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13" / "bin"
    path = f"{wheel_tools}{os.pathsep}{os.environ['PATH']}"  # cuobjdump looks for nvdisasm there
    tool = shutil.which("cuobjdump", path=path)
    assert tool, "run `pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm`"
    output = subprocess.check_output(
        [tool, option, library], text=True, env=os.environ | {"PATH": path}
    )
    for section in output.split("Fatbin elf code")[1:]:
        sm = int(re.search(r"arch = sm_(\d+)", section)[1])
        _, *parts = re.split(r"Function (?:: )?(\w+)", section)
        for name, text in zip(parts[::2], parts[1::2], strict=True):
            yield sm, name, text


@pytest.fixture(scope="module")
def kernels(real_backend):
    found = {}
    for sm, name, text in cuobjdump("--dump-resource-usage", real_backend):
        resources = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", text)}
        found[sm, name] = Kernel(name, sm, resources)
    for sm, name, text in cuobjdump("--dump-sass", real_backend):
        found[sm, name].opcodes = set(re.findall(r"\*/ +(?:@!?\w+ +)?([A-Z][\w.]+)", text))
    assert found
    return list(found.values())


def test_no_kernel_spills_or_keeps_an_array_in_local_memory(kernels):
    assert [kernel for kernel in kernels if kernel.has("STL") or kernel.has("LDL")] == []


def test_all_shared_memory_is_dynamic(kernels):
    # So the size at launch, which the emulator holds to each card's limit, is all there is.
    assert [
        kernel
        for kernel in kernels
        if kernel.resources["SHARED"] > (RESERVED_SHARED_BYTES if kernel.sm >= 90 else 0)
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
