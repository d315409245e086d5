"""Finds the fewest bytes to keep in a higher precision, so that an engine meets a KL budget.

Small errors in different matrices add up to nearly the sum of their divergences. So each matrix
is given a share of the total, and those that cost the most for their size are raised first.
"""

import bisect
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

Formats = dict[str, str]  # a --qformat for each matrix, by name
Trial = Callable[[Formats], float]  # builds an engine, and returns its mean KL

_MOST_TRIALS = 5  # to place the cut in a ranking


@dataclass(frozen=True)
class Upgrade:
    """From one format to the next more precise one."""

    low: str
    high: str
    names: Sequence[str]  # of all matrices
    extra_bytes: Mapping[str, int]  # for each matrix whose storage changes

    def formats(self, lowered: Collection[str]) -> Formats:
        raised = self.extra_bytes.keys() - set(lowered)
        return {name: self.high if name in raised else self.low for name in self.names}


@dataclass
class Search:
    upgrades: Sequence[Upgrade]
    trial: Trial
    probe: Trial  # a cheaper one, on less text: it only has to rank the matrices
    report: Callable[[int, int], None]
    _measured: dict[tuple[str, ...], float] = field(default_factory=dict)
    _costs: dict[str, dict[str, float]] = field(default_factory=dict)  # by an upgrade's low format

    @property
    def most_precise(self) -> Formats:
        return self.upgrades[-1].formats(())

    def kl_of(self, formats: Formats) -> float:
        if (key := tuple(formats.values())) not in self._measured:
            self._measured[key] = self.trial(formats)
        return self._measured[key]

    def smallest_within(self, budget: float) -> Formats:
        """The most precise formats, if none meet the budget."""
        for upgrade in self.upgrades:
            if self.kl_of(lowest := upgrade.formats(upgrade.names)) <= budget:
                return lowest
            if self.kl_of(upgrade.formats(())) <= budget:
                return self._cut(upgrade, budget)
        return self.most_precise

    def _cut(self, upgrade: Upgrade, budget: float) -> Formats:
        """Raises the first few of the ranking. Each count tried is interpolated between two."""
        if upgrade.low not in self._costs:
            self._costs[upgrade.low] = self._sensitivities(upgrade)
        costs = self._costs[upgrade.low]
        ranking = sorted(costs, key=lambda name: -costs[name] / max(upgrade.extra_bytes[name], 1))
        removed = [0.0, *itertools.accumulate(costs[name] for name in ranking)]

        def raising(count: int) -> Formats:
            return upgrade.formats(ranking[count:])

        few, enough = 0, len(ranking)
        for _ in range(_MOST_TRIALS):
            if enough - few <= 1:
                break
            over, under = self.kl_of(raising(few)), self.kl_of(raising(enough))
            share = (over - budget) / (over - under)
            wanted = removed[few] + share * (removed[enough] - removed[few])
            count = bisect.bisect_left(removed, wanted, few + 1, enough - 1)
            few, enough = (few, count) if self.kl_of(raising(count)) <= budget else (count, enough)
        return raising(enough)

    def _sensitivities(self, upgrade: Upgrade) -> dict[str, float]:
        """The KL that each matrix adds by being low.

        A trial for each layer and one for each kind of matrix stand in for one for each matrix.
        """
        layers, kinds = _layers_and_kinds(upgrade.extra_bytes)
        groups, measured = [[], *layers, *kinds], []
        for index, lowered in enumerate(groups):
            self.report(index, len(groups))
            measured.append(self.probe(upgrade.formats(lowered)))
        added = [max(kl - measured[0], 1e-12) for kl in measured[1:]]
        shares = dict.fromkeys(upgrade.extra_bytes, 1.0)
        for kind, kl in zip(kinds, added[len(layers) :], strict=True):
            shares |= dict.fromkeys(kind, kl)
        return {
            name: kl * shares[name] / sum(shares[other] for other in layer)
            for layer, kl in zip(layers, added[: len(layers)], strict=True)
            for name in layer
        }


def _layers_and_kinds(names: Collection[str]) -> tuple[list[list[str]], list[list[str]]]:
    """Two ways to group matrices. An embedding or a head is a layer of its own, of no kind."""
    layers: dict[str, list[str]] = {}
    kinds: dict[str, list[str]] = {}
    for name in names:
        numbered = re.fullmatch(r"(.*?\.\d+)\.(.*)", name)
        layers.setdefault(numbered[1] if numbered else name, []).append(name)
        if numbered:
            kinds.setdefault(numbered[2], []).append(name)
    return list(layers.values()), list(kinds.values())
