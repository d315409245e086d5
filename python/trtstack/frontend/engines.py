"""Opens several engines in one process, and sizes their KV caches together.

Those on the CPU need nothing here to share its cores: their steps take turns by themselves.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trtstack import _executor
from trtstack.engine import Engine, is_engine
from trtstack.executor.runtime_options import RuntimeOptions
from trtstack.llm import LLM
from trtstack.llm.cached_engines import hold
from trtstack.llm.engine_cache import find_or_build_engine
from trtstack.llm.options import sort_options
from trtstack_machine.plan_sizes import kv_bytes_per_token

# Any other option describes one model, and is for the first engine alone.
_KEYWORDS_OF_ALL = ("target", "qformat", "dtype", "generation_config", "trust_special_tokens")
_RUNTIME_OF_ALL = ("threads", "scheduler_policy", "kv_reuse", "kv_cache_fraction")
_DEFAULT_FRACTION = 0.9  # as in kv_sizing.cpp
# An engine's default buffers take less than this of what its weights leave: see step_sizing.cpp.
_BUFFERS = 0.1


@dataclasses.dataclass(eq=False)
class _Member:
    model: str
    keywords: dict[str, Any]
    runtime: RuntimeOptions
    llm: LLM | None = None

    @functools.cached_property
    def engine(self) -> Engine:
        """Builds a model now, since its size is needed before any engine is loaded."""
        options = dict(self.keywords)
        options.pop("generation_config", None)
        tokenizer = options.pop("tokenizer", None)
        build = sort_options(options).build
        if not is_engine(Path(self.model).expanduser()):
            build["tokenizer"] = tokenizer
        path = find_or_build_engine(self.model, **build)
        hold(self, path)  # or building the next one could prune it
        return Engine.open(path)

    @property
    def weight_bytes(self) -> int:
        """On the first card, which all engines use."""
        return self.engine.rank_bytes[0]

    @functools.cached_property
    def token_bytes(self) -> int:
        return kv_bytes_per_token(self.engine.read_plan())

    def open(self, stack: contextlib.ExitStack, **changes: Any) -> None:
        runtime = dataclasses.replace(self.runtime, **changes)
        self.llm = stack.enter_context(LLM(self.model, **self.keywords, **runtime.llm_keywords()))


@contextlib.contextmanager
def open_engines(
    models: Sequence[str], keywords: Mapping[str, Any], runtime: RuntimeOptions
) -> Iterator[list[LLM]]:
    """`models` are engines, or models to build. `keywords` are those of `LLM`."""
    of_all = (
        {name: keywords[name] for name in _KEYWORDS_OF_ALL if name in keywords},
        RuntimeOptions(**{name: getattr(runtime, name) for name in _RUNTIME_OF_ALL}),
    )
    members = [_Member(models[0], dict(keywords), runtime)]
    members += [_Member(model, *of_all) for model in models[1:]]
    with contextlib.ExitStack() as stack:
        if len(members) == 1:
            members[0].open(stack)
        else:
            on_cpu = [member for member in members if member.engine.target == "cpu"]
            on_gpu = [member for member in members if member not in on_cpu]
            for member in on_gpu if on_cpu else ():
                member.runtime = dataclasses.replace(member.runtime, threads=None)
            _open_on_gpu(on_gpu, runtime.kv_cache_fraction, stack)
            _open_on_cpu(on_cpu, runtime.kv_cache_fraction, stack)
        yield [member.llm for member in members if member.llm is not None]


def _open_on_cpu(
    members: list[_Member], fraction: float | None, stack: contextlib.ExitStack
) -> None:
    """These caches take memory only as they fill, so each engine finds all of it free."""
    for member in members:
        if fraction is None or not member.token_bytes:
            member.open(stack)
        else:
            member.open(stack, kv_cache_fraction=fraction * _share(member, members))


def _open_on_gpu(
    members: list[_Member], fraction: float | None, stack: contextlib.ExitStack
) -> None:
    """The caches take together what one would take of the memory that all weights leave."""
    for member in members:
        if not member.token_bytes:
            member.open(stack)
    # A cache whose size was given comes first. Then the heaviest, so that least is set aside.
    waiting = sorted(
        (member for member in members if member.token_bytes),
        key=lambda member: (member.runtime.kv_cache_tokens is None, -member.weight_bytes),
    )
    if len(waiting) < 2:
        for member in waiting:
            member.open(stack)
        return
    free, most = _executor.gpu_memory(waiting[0].engine.target)
    fraction = fraction or min(_DEFAULT_FRACTION, most / max(free, 1))
    untouched = (1 - fraction) * (free - sum(member.weight_bytes for member in waiting))
    while waiting:
        member, *later = waiting
        free = _executor.gpu_memory(member.engine.target)[0]
        left = free - member.weight_bytes
        room = left - untouched - sum(each.weight_bytes for each in later) / (1 - _BUFFERS)
        if min(room, untouched) <= 0:
            needed = sum(each.weight_bytes for each in waiting)
            raise RuntimeError(
                f"the GPU has {free >> 20} MiB free, too little for the {needed >> 20} MiB of "
                f"{', '.join(each.model for each in waiting)} and a KV cache for each: "
                "build with a smaller --qformat, or serve fewer engines"
            )
        share = 1 if member.runtime.kv_cache_tokens else _share(member, waiting)
        member.open(stack, kv_cache_fraction=share * room / left)
        waiting = later


def _share(member: _Member, members: list[_Member]) -> float:
    """Such that every cache holds about as many tokens."""
    return member.token_bytes / sum(each.token_bytes for each in members)
