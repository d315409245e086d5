"""Rotary position frequencies, from a config in either of transformers' spellings."""

import math
from collections.abc import Callable

import numpy as np

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.errors import BuildError
from trtstack_builder.models.network import Dimensions
from trtstack_builder.parameter import Floats

_DEFAULT_THETA = 10000.0


def inverse_frequencies(config: Config, dims: Dimensions) -> Floats:
    if dims.head_size % 2:
        raise BuildError(f"config.json: rotary heads need an even size, not {dims.head_size}")
    # Transformers 4 wrote rope_scaling beside rope_theta; 5 keeps both in rope_parameters.
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for name, value in rope.fields.items():
        if isinstance(value, dict):
            raise rope.error(name, "is not supported: all layers must share one RoPE")
    config.refuse_unless(partial_rotary_factor=1, rope_interleaved=False)
    rope.refuse_unless(partial_rotary_factor=1)

    kind = rope.choice("rope_type" if rope.get("rope_type") else "type", _KINDS, "default")
    if not (rope.get("rope_type") or rope.get("type")) and rope.get("factor", 1) != 1:
        raise rope.error("factor", "needs a rope_type")
    plain = _theta(config, rope) ** -(np.arange(0, dims.head_size, 2) / dims.head_size)
    return _KINDS[kind](plain.astype(np.float32), rope, dims).astype(np.float32)


def _theta(config: Config, rope: Config) -> float:
    """A null is refused: the default would build a model that runs, but is wrong."""
    for section in (rope, config):
        if "rope_theta" in section.fields:
            return section.positive("rope_theta")
    return _DEFAULT_THETA


def _llama3(plain: Floats, rope: Config, dims: Dimensions) -> Floats:
    """Slows the long waves by `factor`, keeps the short ones, and blends those between."""
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high < low:
        raise rope.error("high_freq_factor", f"must not be below low_freq_factor = {low}")
    context = rope.size("original_max_position_embeddings", dims.max_positions)
    turns_in_context = plain * (context / (2 * math.pi))
    slowing = np.interp(turns_in_context, [low, high], [1 / rope.positive("factor"), 1])
    return np.asarray(plain * slowing, dtype=np.float32)


_KINDS: dict[str, Callable[[Floats, Config, Dimensions], Floats]] = {
    "default": lambda plain, rope, dims: plain,
    "linear": lambda plain, rope, dims: plain / np.float32(rope.positive("factor")),
    "llama3": _llama3,
}
