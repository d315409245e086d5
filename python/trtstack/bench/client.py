"""What a benchmark needs of an engine or a server."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from trtstack.bench.workload import Prompt


@dataclass
class Exchange:
    """One request. Times are readings of `time.perf_counter`."""

    start: float
    chunk_times: list[float] = field(default_factory=list)  # of each piece of output
    text: str = ""
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


class Client(Protocol):
    async def ask(self, prompt: Prompt, max_tokens: int, exchange: Exchange) -> None:
        """Streams a greedy answer into `exchange`. A failure is recorded there, not raised."""

    def describe(self) -> dict[str, Any]:
        """What is being measured."""

    def peak_memory(self) -> dict[str, int]:
        """Bytes, by kind. It may be empty."""


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)


def peak_resident_bytes(process: int | str) -> int:
    with open(f"/proc/{process}/status") as status:  # noqa: PTH123
        return next((int(line.split()[1]) * 1024 for line in status if "VmHWM" in line), 0)
