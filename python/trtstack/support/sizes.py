"""Numbers of bytes, as people write them."""

import re
from fractions import Fraction


def parse_size(value: object) -> int:
    """kB, MB, GB and TB count in thousands; K, M, G, T and KiB and the like in 1024s."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(ib|i|b)?|b)?", str(value).lower())
    if found is None:
        raise ValueError(f"{value!r} is not a size such as 4096, 500MB or 2GiB")
    number, prefix, suffix = found.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    size = Fraction(number) * (1000 if suffix == "b" else 1024) ** power
    if size >= 1 << 63:
        raise ValueError(f"{value!r} is too large")
    return int(size)


def format_size(size: float) -> str:
    """In thousands, as disks and downloads count."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
