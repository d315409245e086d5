"""The smallest changes to a build that make it fit."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trtstack.planning.cards import CARDS, Card
from trtstack.planning.fit import Fit, Planner
from trtstack_builder import BuildError, BuildOptions
from trtstack_builder.options import flag_of

Settings = dict[str, Any]  # fields of BuildOptions

_RANKS = (2, 4, 8)  # that one machine has
_BITS = {"full_prec": 16, "fp8": 8, "int8": 8, "fp8_block": 8}  # the others have 4
_SAME_ARITHMETIC = {"tp_size", "moe_tp_size", "max_seq_len", "max_batch_size", "max_num_tokens"}


@dataclass(frozen=True)
class Change:
    flags: tuple[str, ...]
    fit: Fit

    def __str__(self) -> str:
        return f"With {' '.join(self.flags)} it {self.fit.summary()}"


def smallest_changes(planner: Planner, options: BuildOptions, failed: Fit) -> list[Change]:
    """On the fewest cards, the one that loses least; and then one that quantizes nothing more.

    Where eight of these cards are too few, it is the first larger card that will do.
    """
    search = _Search(planner, options, failed)
    larger = [card for card in CARDS.values() if card.free_bytes > failed.card.free_bytes]
    for card in (failed.card, *sorted(larger, key=lambda card: card.free_bytes)):
        candidates = search.candidates(card)
        first = next(filter(None, (search.attempt(each, card) for each in candidates)), None)
        if first is None:
            continue
        if search.latest.keys() <= _SAME_ARITHMETIC:
            return [first]
        exact = (each for each in candidates if each.keys() <= _SAME_ARITHMETIC)
        second = next(filter(None, (search.attempt(each, card) for each in exact)), None)
        return [first, second] if second else [first]
    return []


class _Search:
    def __init__(self, planner: Planner, options: BuildOptions, failed: Fit) -> None:
        self._planner, self._options, self._failed = planner, options, failed
        self.latest: Settings = {}  # the last that were attempted

    def candidates(self, card: Card) -> Iterator[Settings]:
        options = self._options
        for ranks in (options.tp_size, *(n for n in _RANKS if n > options.tp_size)):
            split: Settings = {} if ranks == options.tp_size else {"tp_size": ranks}
            if split and options.moe_tp_size and options.moe_ep_size:
                split["moe_tp_size"] = max(1, ranks // options.moe_ep_size)
            for formats in self._formats(card):
                yield formats | split
                if not split:
                    yield from (formats | limits for limits in self._limits(formats, card))

    def attempt(self, settings: Settings, card: Card) -> Change | None:
        self.latest = settings
        fit = self._fit(settings, card)
        if fit is None or not fit.fits:
            return None
        flags = [word for name, value in settings.items() for word in (flag_of(name), str(value))]
        return Change((*flags, *(("--gpu", card.name) if card != self._failed.card else ())), fit)

    def _formats(self, card: Card) -> Iterator[Settings]:
        """From the most precise to the least."""
        prepared, weights = self._failed.layout.prepared, list[Settings]([{}])
        if prepared.scheme is None:
            bits = _BITS.get(self._options.stored_format, 4)
            narrower = ("fp8" if card.has_fp8 else "int8", "int4")
            weights += [{"qformat": name} for name in narrower if _BITS.get(name, 4) < bits]
        for each in weights:
            yield each
            if prepared.options.kv_cache_dtype == "auto" and not prepared.dims.latent:
                yield each | {"kv_cache_dtype": "fp8"}

    def _limits(self, formats: Settings, card: Card) -> Iterator[Settings]:
        """Those that the user gave, lowered to what the executor would choose."""
        names = ("max_seq_len", "max_batch_size", "max_num_tokens")
        given = {name: value for name in names if (value := getattr(self._options, name))}
        for lowered in (*([name] for name in given), *([given] * (len(given) > 1))):
            fit = self._fit(formats | dict.fromkeys(lowered), card)
            if fit is not None and fit.pools is not None:
                chosen = {name: getattr(fit.pools, name) for name in lowered}
                yield {name: value for name, value in chosen.items() if value < given[name]}

    def _fit(self, settings: Settings, card: Card) -> Fit | None:
        """None if it cannot be built, or if its weights alone are sure to be too large."""
        bits = _BITS.get(settings["qformat"], 4) if "qformat" in settings else 16
        matrices = self._failed.layout.prepared.matrices
        least = sum(min(m.stored_bytes, m.rows * m.columns * bits // 8) for m in matrices)
        if least > card.free_bytes * settings.get("tp_size", self._options.tp_size):
            return None
        try:
            return self._planner.fit(dataclasses.replace(self._options, **settings), card)
        except BuildError:
            return None
