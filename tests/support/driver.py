"""An NVIDIA driver for child processes, which describes cards and runs nothing."""

import subprocess
from pathlib import Path


def driver_environment(folder: Path, version: int, *sms: int) -> dict[str, str]:
    """Each card has as many GiB as its sm. nvcc compiles it, since nvcc knows where cuda.h is."""
    source, compiled = Path(__file__).with_suffix(".c"), folder / "driver.o"
    cards = r"\,".join(map(str, [*sms, 0]))
    flags = ["-Xcompiler=-fPIC", f"-DVERSION={version}", f"-DSMS={cards}"]
    subprocess.run(["nvcc", "-c", *flags, source, "-o", compiled], check=True)
    subprocess.run(["cc", "-shared", compiled, "-o", folder / "libcuda.so.1"], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}
