"""Rotary position frequencies, from a config in either of transformers' spellings."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.errors import BuildError
from trtstack_builder.models.network import Dimensions
from trtstack_builder.options import INT32_MAX
from trtstack_builder.parameter import Floats

_DEFAULT_THETA = 10000.0
_TRAINED = "original_max_position_embeddings"

Frequencies = tuple[Floats, float]  # and the magnitude of their cosines and sines


@dataclass(frozen=True)
class Rope:
    """One set of rotary settings. Where its `section` is silent, the whole `config` speaks."""

    config: Config
    section: Config
    theta_field: str = "rope_theta"  # in `config`
    may_be_partial: bool = False  # elsewhere, transformers ignores partial_rotary_factor or fails

    @property
    def kind(self) -> str:
        field = "rope_type" if self.section.get("rope_type") else "type"
        if not self.section.get(field) and self.section.get("factor", 1) != 1:
            raise self.section.error("factor", "needs a rope_type")
        return self.section.choice(field, _KINDS, "default")

    @property
    def theta(self) -> float:
        """A null is refused: the default would build a model that runs, but is wrong."""
        for owner, field in ((self.section, "rope_theta"), (self.config, self.theta_field)):
            if field in owner.fields:
                if (theta := owner.positive(field)) <= 1:
                    raise owner.error(field, "must be above 1")
                return theta
        return _DEFAULT_THETA

    @property
    def stated_positions(self) -> int:
        return self.config.size("max_position_embeddings")

    @property
    def trained_positions(self) -> int:
        """The context before any scaling. Here alone the outer field wins, as in transformers."""
        return self.config.size(_TRAINED, self.section.size(_TRAINED, self.stated_positions))

    @property
    def factor(self) -> float:
        return self.section.positive("factor", self.stated_positions / self.trained_positions)

    def max_positions(self, max_seq_len: int | None) -> int:
        """The most that an engine built for `max_seq_len` can ever be asked to serve."""
        if self.kind == "longrope":
            return min(max_seq_len or INT32_MAX, self.stated_positions)
        if self.kind == "yarn" and self.section.get(_TRAINED):
            # Qwen's instructions add the section, and leave max_position_embeddings alone.
            stretched = int(min(self.trained_positions * self.factor, INT32_MAX))
            return max(stretched, self.stated_positions)
        return self.stated_positions

    def is_long(self, dims: Dimensions) -> bool:
        return self.kind == "longrope" and dims.max_positions > self.trained_positions

    def frequencies(self, dims: Dimensions) -> Frequencies:
        self.config.refuse_unless(rope_interleaved=False)
        self.section.refuse_unless(mrope_section=None, short_mscale=None, long_mscale=None)
        size = self.rotated_size(dims.head_size)
        plain = (self.theta ** -(np.arange(0, size, 2) / size)).astype(np.float32)
        scaled, magnitude = _KINDS[self.kind](plain, self, dims)
        return scaled.astype(np.float32), magnitude

    def rotated_size(self, head_size: int) -> int:
        field = "partial_rotary_factor"
        owner = self.config if self.section.get(field) is None else self.section
        if not self.may_be_partial:
            self.config.refuse_unless(partial_rotary_factor=1)
            self.section.refuse_unless(partial_rotary_factor=1)
        share = owner.positive(field, 1)
        if share > 1:
            raise owner.error(field, "must not be above 1")
        if (size := int(head_size * share)) % 2 or not size:
            raise BuildError(f"config.json: rotary heads need an even size, not {size}")
        return size


def shared_rope(config: Config, *, may_be_partial: bool = False) -> Rope:
    # Transformers 4 wrote rope_scaling beside rope_theta; 5 keeps both in rope_parameters.
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for name, value in section.fields.items():
        if isinstance(value, dict):
            raise section.error(name, "is not supported: all layers must share one RoPE")
    return Rope(config, section, may_be_partial=may_be_partial)


def _linear(plain: Floats, rope: Rope, dims: Dimensions) -> Frequencies:
    return plain / np.float32(rope.section.positive("factor")), 1.0


def _llama3(plain: Floats, rope: Rope, dims: Dimensions) -> Frequencies:
    """Slows the long waves by `factor`, keeps the short ones, and blends those between."""
    section = rope.section
    low, high = section.positive("low_freq_factor"), section.positive("high_freq_factor")
    if high < low:
        raise section.error("high_freq_factor", f"must not be below low_freq_factor = {low}")
    turns_in_context = plain * (rope.trained_positions / (2 * math.pi))
    slowing = np.interp(turns_in_context, [low, high], [1 / section.positive("factor"), 1])
    return np.asarray(plain * slowing, np.float32), 1.0


def _yarn(plain: Floats, rope: Rope, dims: Dimensions) -> Frequencies:
    """As llama3, but the blend is linear in the pair's index, and the scores are sharpened."""
    section, factor, pairs = rope.section, rope.factor, len(plain)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(rope.trained_positions / (2 * math.pi * times), rope.theta)

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_that_turns(section.positive("beta_fast", 32))
    last = pair_that_turns(section.positive("beta_slow", 1))
    if section.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
    magnitude = sharpening(1)
    if section.get("mscale") and section.get("mscale_all_dim"):
        magnitude = sharpening(section.positive("mscale"))
        magnitude /= sharpening(section.positive("mscale_all_dim"))
    scaled = np.asarray(plain * (1 - slowed + slowed / factor), np.float32)
    return scaled, section.positive("attention_factor", magnitude)


def _longrope(plain: Floats, rope: Rope, dims: Dimensions) -> Frequencies:
    """Each pair has a short and a long factor. The sequence limit picks one, for all positions.

    Switching as a sequence grows would void its cached keys.
    """
    short, long = (rope.section.positives(f"{n}_factor", len(plain)) for n in ("short", "long"))
    magnitude = math.sqrt(1 + math.log(max(rope.factor, 1), max(rope.trained_positions, 2)))
    factors = np.array(long if rope.is_long(dims) else short, np.float32)
    return plain / factors, rope.section.positive("attention_factor", magnitude)


_KINDS: dict[str, Callable[[Floats, Rope, Dimensions], Frequencies]] = {
    "default": lambda plain, rope, dims: (plain, 1.0),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
