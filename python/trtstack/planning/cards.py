"""NVIDIA's cards, by their published figures."""

import re
from dataclasses import dataclass

from trtstack_machine import gpu

_MIB, _GIB = 1 << 20, 1 << 30
_FREE_PART = 0.98  # the driver and a process's context take the rest


@dataclass(frozen=True)
class Card:
    name: str
    sm: int
    free_bytes: int
    bytes_per_second: float | None = None  # these are unknown for a card that the table lacks
    operations_per_second: float | None = None  # of dense 16-bit products, summed in float32

    @property
    def has_fp8(self) -> bool:
        return self.sm >= 89


# Its name in the driver, sm, MiB, GB/s and TFLOP/s.
_TABLE = {
    "a10": ("A10", 86, 23_028, 600, 125),
    "l4": ("L4", 89, 23_034, 300, 121),
    "rtx-3090": ("GeForce RTX 3090", 86, 24_576, 936, 71),
    "rtx-4090": ("GeForce RTX 4090", 89, 24_564, 1008, 165),
    "rtx-5090": ("GeForce RTX 5090", 120, 32_607, 1792, 210),
    "a100-40gb": ("A100-SXM4-40GB", 80, 40_960, 1555, 312),
    "l40s": ("L40S", 89, 46_068, 864, 362),
    "a100": ("A100-SXM4-80GB", 80, 81_920, 2039, 312),
    "h100": ("H100 80GB HBM3", 90, 81_559, 3350, 989),
    "h100-pcie": ("H100 PCIe", 90, 81_559, 2000, 756),
    "rtx-pro-6000": ("RTX PRO 6000 Blackwell Workstation Edition", 120, 97_887, 1792, 504),
    "h200": ("H200", 90, 143_771, 4800, 989),
    "b200": ("B200", 100, 183_359, 8000, 2250),
}
_ALIASES = {"a100-80gb": "a100", "h100-80gb": "h100", "h100-sxm": "h100"}
_ALIASES |= {number: f"rtx-{number}" for number in ("3090", "4090", "5090")}


def _free_of(total: int) -> int:
    return int(total * _FREE_PART / _GIB * 4) * _GIB // 4


CARDS = {
    name: Card(name, sm, _free_of(mebibytes * _MIB), gigabytes * 1e9, teraflops * 1e12)
    for name, (_, sm, mebibytes, gigabytes, teraflops) in _TABLE.items()
}


def _plain(name: str) -> str:
    return re.sub(r"^nvidia|[^a-z0-9]", "", name.lower())


_SPELLINGS = {
    _plain(spelling): name
    for spelling, name in [
        *_ALIASES.items(),
        *((spelling, name) for name, row in _TABLE.items() for spelling in (name, row[0])),
    ]
}


def card_named(name: str) -> Card:
    if _plain(name) not in _SPELLINGS:
        raise ValueError(f"--gpu {name} is not a known card (known: {', '.join(CARDS)})")
    return CARDS[_SPELLINGS[_plain(name)]]


def local_card() -> Card | None:
    """This machine's, as if nothing else ran on it."""
    if (found := gpu.probe_gpus().usable_gpu) is None:
        return None
    if _plain(found.name) in _SPELLINGS:
        return card_named(found.name)
    return Card(found.name, found.sm, _free_of(found.memory_bytes))
