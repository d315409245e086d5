"""The kernels in a compiled back end, as cuobjdump shows them."""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Kernel:
    name: str  # mangled
    sm: int
    opcodes: frozenset[str]
    digest: str  # of its instructions alone, since a name depends on the source's folder

    def has(self, instruction: str) -> bool:
        return any(re.match(instruction + r"\b", opcode) for opcode in self.opcodes)

    def __repr__(self) -> str:
        return f"{self.name} (sm_{self.sm})"


def cuobjdump(option: str, library: Path) -> Iterator[tuple[int, str, str]]:
    """Yields (sm, mangled name, text) for each kernel."""
    wheel_tools = Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13" / "bin"
    path = f"{wheel_tools}{os.pathsep}{os.environ['PATH']}"  # cuobjdump looks for nvdisasm there
    tool = shutil.which("cuobjdump", path=path)
    if tool is None:
        raise FileNotFoundError("run `pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm`")
    output = subprocess.check_output(
        [tool, option, library], text=True, env=os.environ | {"PATH": path}
    )
    for section in output.split("Fatbin elf code")[1:]:
        sm = int(re.findall(r"arch = sm_(\d+)", section)[0])
        _, *parts = re.split(r"Function (?:: )?(\w+)", section)
        for name, text in zip(parts[::2], parts[1::2], strict=True):
            yield sm, name, text


def read_kernels(library: Path) -> list[Kernel]:
    kernels = []
    for sm, name, text in cuobjdump("--dump-sass", library):
        opcodes = frozenset(re.findall(r"\*/ +(?:@!?\w+ +)?([A-Z][\w.]+)", text))
        words = "".join(re.findall(r"/\* 0x([0-9a-f]{16}) \*/", text))
        if not words:
            raise ValueError(f"cuobjdump shows no instructions for {name}")
        kernels.append(Kernel(name, sm, opcodes, hashlib.sha256(words.encode()).hexdigest()[:12]))
    if not kernels:
        raise ValueError(f"{library} has no machine code")
    return kernels


def demangled(name: str) -> str:
    """As a profiler spells it."""
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    return (demangle(name.encode(), None, None, None) or name.encode()).decode()
