"""Steps and their parts in Chrome's trace-event format, which Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from trtstack.bench.profile.steps import Steps
from trtstack.bench.profile.work import Json, Work

_PROCESS = 1
# The format counts microseconds. Times are rounded to eighths, which floats hold exactly, so that
# a part ends just where the next begins: a viewer drops one that overlaps it by a nanosecond.
_TICK_NANOSECONDS = 125
_TICK = _TICK_NANOSECONDS / 1000


def write_trace(path: Path, steps: Steps, work: Sequence[list[Work]]) -> None:
    encode = json.JSONEncoder(separators=(",", ":")).encode
    name = {"ph": "M", "name": "process_name", "pid": _PROCESS, "args": {"name": "trtstack"}}
    with path.open("w") as file:
        file.write('{"traceEvents":[\n' + encode(name))
        for rank, parts in enumerate(work):
            file.writelines(f",\n{encode(event)}" for event in _events(rank, steps, parts))
        file.write("\n]}\n")


def _events(rank: int, steps: Steps, parts: list[Work]) -> Iterator[Json]:
    track = {"pid": _PROCESS, "tid": rank + 1}
    yield {"ph": "M", "name": "thread_name", **track, "args": {"name": f"rank {rank}"}}

    def span(name: str, kind: str, start: float, end: float) -> Json:
        return {"ph": "X", "name": name, "cat": kind, "ts": start, "dur": end - start, **track}

    shapes = {"sequences": steps.sequences, "tokens": steps.tokens, "outputs": steps.outputs}
    for step, times in enumerate(steps.times[rank] - steps.times.min()):
        marks = (times // _TICK_NANOSECONDS * _TICK).tolist()
        name = "prefill" if steps.has_prefill[step] else "decode"
        shape = {field: int(counts[step]) for field, counts in shapes.items()}
        yield span(name, "step", marks[0], marks[-1]) | {"args": {"step": step, **shape}}
        for part, start, end in zip(parts, marks, marks[1:], strict=False):
            if end > start:
                yield span(part.name, part.kind, start, end)
