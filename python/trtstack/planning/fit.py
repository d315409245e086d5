"""Lays a model out as the builder would, and has the executor's sizing code place it on a card."""

import math
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trtstack import _executor
from trtstack.engine import Engine
from trtstack.planning import workspaces
from trtstack.planning.cards import Card
from trtstack.planning.workspaces import Json
from trtstack_builder import BuildOptions
from trtstack_builder.checkpoint.source import Source
from trtstack_builder.pipeline.hollow import write_hollow_engine
from trtstack_builder.pipeline.prepare import PreparedBuild

DEFAULT_CHAT_TOKENS = 4096


@dataclass(frozen=True)
class Layout:
    """A hollow engine, which is the same for every card."""

    prepared: PreparedBuild
    plans: list[Json]  # for each rank
    weight_bytes: list[int]  # likewise
    engine: Engine


@dataclass(frozen=True)
class Pools:
    max_seq_len: int
    max_batch_size: int
    max_num_tokens: int
    buffer_bytes: int  # on the fullest card
    kv_tokens: int  # where all layers have windows, in the pool of the narrowest
    windowed_kv_tokens: int | None  # beside a pool for full attention
    state_slots: int  # for running sequences
    chats: int


@dataclass(frozen=True)
class Fit:
    layout: Layout
    card: Card
    chat_tokens: int
    pools: Pools | None = None
    problem: str | None = None  # why it does not fit

    @property
    def fits(self) -> bool:
        return self.problem is None

    def summary(self) -> str:
        ranks = len(self.layout.plans)
        cards = f"{ranks} x {self.card.name}" if ranks > 1 else f"one {self.card.name}"
        if self.pools is None or not self.fits:
            return f"does not fit {cards}: {self.problem}"
        if self.layout.engine.task != "generate":
            return f"fits {cards}"
        return (
            f"fits {cards}, with a KV cache of {self.pools.kv_tokens:,} tokens: "
            f"{self.pools.chats:,} chats of {self.chat_tokens:,} at once"
        )


class Planner:
    """Keeps its hollow engines, which take almost no disk, until it is closed."""

    def __init__(
        self, source: Source, chat_tokens: int | None = None, kv_fraction: float | None = None
    ) -> None:
        self._source, self._chat_tokens = source, chat_tokens
        self._config = {"kv_cache_config": {"free_gpu_memory_fraction": kv_fraction}}
        self._folder = tempfile.TemporaryDirectory(prefix="trtstack-plan-")
        self._layouts: dict[BuildOptions, Layout] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def fit(self, options: BuildOptions, card: Card) -> Fit:
        """It fits if the executor would start, and have room for one chat."""
        layout = self._lay_out(options)
        longest = layout.engine.max_seq_len
        chat = self._chat_tokens or min(DEFAULT_CHAT_TOKENS, longest)
        if chat > longest:
            raise ValueError(f"--chat-tokens {chat} exceeds the max_seq_len of {longest}")
        if (weights := max(layout.weight_bytes)) > card.free_bytes:
            problem = f"the weights take {gib(weights)} of a card's {gib(card.free_bytes)}"
            return Fit(layout, card, chat, problem=problem)
        output = workspaces.bytes_per_output(layout.plans)
        rooms = [
            (card.free_bytes, workspaces.bytes_per_row(plan, card.sm), output)
            for plan in layout.plans
        ]
        try:
            sizes = _executor.forecast_sizes(os.fsencode(layout.engine.path), self._config, rooms)
        except (RuntimeError, ValueError) as error:
            if str(error).startswith("cannot use"):  # the hollow engine: no fault of the card's
                raise
            return Fit(layout, card, chat, problem=str(error).partition(". ")[0])
        pools = _pools(layout, sizes, chat)
        if pools.max_seq_len < chat:
            problem = f"the KV cache holds {pools.max_seq_len:,} tokens, and a chat has {chat:,}"
            return Fit(layout, card, chat, pools, problem)
        if options.max_seq_len and pools.max_seq_len < options.max_seq_len:
            problem = f"the KV cache holds {pools.max_seq_len:,} tokens, less than --max-seq-len"
            return Fit(layout, card, chat, pools, problem)
        return Fit(layout, card, chat, pools)

    def _lay_out(self, options: BuildOptions) -> Layout:
        if options not in self._layouts:
            folder = Path(tempfile.mkdtemp(dir=self._folder.name))
            prepared = write_hollow_engine(self._source, options, folder)
            engine = Engine.open(folder)
            plans = [engine.read_plan(rank) for rank in range(engine.world_size)]
            self._layouts[options] = Layout(prepared, plans, engine.rank_bytes, engine)
        return self._layouts[options]


def gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"


def _pools(layout: Layout, sizes: dict[str, Any], chat: int) -> Pools:
    block = layout.engine.config["build_config"]["tokens_per_block"]
    groups = list(zip(layout.plans[0]["kv_groups"], sizes["blocks"], strict=True))
    most = [sizes["max_batch_size"], sizes["running_states"] or sizes["max_batch_size"]]
    for group, blocks in groups:  # a window seldom starts on a block's boundary
        held = min(chat, group.get("window", chat) + block)
        most.append(blocks // math.ceil(held / block))
    full = [blocks * block for group, blocks in groups if "window" not in group]
    windowed = [blocks * block for group, blocks in groups if "window" in group]
    return Pools(
        sizes["max_seq_len"],
        sizes["max_batch_size"],
        sizes["max_num_tokens"],
        max(sizes["step_bytes"]),
        kv_tokens=min(full or windowed, default=0),
        windowed_kv_tokens=min(windowed) if full and windowed else None,
        state_slots=sizes["running_states"],
        chats=max(1, min(most)) if sizes["max_seq_len"] >= chat else 0,
    )
