"""Generates with a cpu engine and keeps its hidden states, on which a draft head is trained."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from trtstack import _executor
from trtstack.engine import Engine

_BATCH_SIZE = 48
_Rows = NDArray[np.float32]


@dataclass(frozen=True)
class Trace:
    """A prompt and its answer. The last token was never fed back, so it has no rows."""

    tokens: list[int]
    layer_inputs: _Rows  # [tokens - 1, layers * hidden size]
    final_states: _Rows  # [generated tokens, hidden size]: normed, as the vocabulary's matrix reads


@dataclass
class _Running:
    tokens: list[int]
    computed: int = 0
    layer_inputs: list[_Rows] = field(default_factory=list)
    final_states: list[_Rows] = field(default_factory=list)


def trace(
    engine_dir: str | os.PathLike[str],
    prompts: Sequence[Sequence[int]],
    layers: Sequence[int],
    max_tokens: int,
    temperature: float,
) -> Iterator[Trace]:
    """Yields each as it ends. `layers` count from 0, and lie from the second to the last."""
    engine = Engine.open(engine_dir)
    longest = max(map(len, prompts))
    length = -(-(longest + max_tokens) // 256) * 256  # of whole blocks
    config = {
        "max_batch_size": _BATCH_SIZE,
        "max_num_tokens": _BATCH_SIZE + longest,
        "max_seq_len": length,
        "kv_cache_config": {"max_tokens": _BATCH_SIZE * length},
    }
    names = [*(f"model.layers.{layer}.input_layernorm" for layer in layers), "model.norm"]
    tracer = _executor.Tracer(os.fsencode(engine_dir), config, names)
    waiting, running = deque(prompts), dict[int, _Running]()
    while waiting or running:
        if waiting and (free := set(range(_BATCH_SIZE)) - running.keys()):
            running[min(free)] = _Running(list(waiting.popleft()))
        slices = [(slot, s.computed, s.tokens[s.computed :]) for slot, s in running.items()]
        drawn, values = tracer.step(slices, temperature, len(waiting))
        *inputs, finals = (np.frombuffer(value, np.float32) for value in values)
        ends = np.cumsum([len(tokens) for *_, tokens in slices])
        rows = np.split(np.hstack([x.reshape(ends[-1], -1) for x in inputs]), ends[:-1])
        finals = finals.reshape(len(slices), -1)
        for (slot, *_), token, own, final in zip(slices, drawn, rows, finals, strict=True):
            one = running[slot]
            one.computed = len(one.tokens)
            one.tokens.append(token)
            one.layer_inputs.append(own)
            one.final_states.append(final)
            if token in engine.eos_token_ids or len(one.final_states) == max_tokens:
                del running[slot]
                yield Trace(one.tokens, np.vstack(one.layer_inputs), np.vstack(one.final_states))
