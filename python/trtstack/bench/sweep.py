"""Finds the highest load that meets an SLO."""

from collections.abc import Awaitable, Callable

from trtstack.bench.load import Load
from trtstack.bench.summary import Summary

_DOUBLINGS = 12
_HALVINGS = 3
_RESOLUTION = 1.15  # the ratio of a load that fails to one that passes, at which the search ends


def size_of(load: Load) -> float:
    return load.rate or load.concurrency or 0


async def sweep(
    measure: Callable[[Load], Awaitable[Summary]], start: Load, requests: int | None
) -> list[Summary]:
    """Doubles or halves the load until the verdict changes, then bisects. Sorted by load.

    A fixed number of `requests` is also the most that can run at a time.
    """
    most = requests if requests and not start.rate else size_of(start) * 2**_DOUBLINGS
    points: dict[Load, Summary] = {}
    load = start
    while load not in points:
        points[load] = await measure(load)
        passes = max((size_of(at) for at, p in points.items() if p.meets_slo), default=None)
        fails = min((size_of(at) for at, p in points.items() if not p.meets_slo), default=None)
        if fails is None:
            size = min(2 * size_of(load), most)
        elif passes is None:
            size = max(fails / 2, size_of(start) / 2**_HALVINGS)
        elif fails > passes * _RESOLUTION:
            size = (passes + fails) / 2
        else:
            break
        load = Load(rate=size) if start.rate else Load(concurrency=max(1, int(size)))
    return sorted(points.values(), key=lambda point: size_of(point.load))


def capacity_of(points: list[Summary]) -> Summary | None:
    return next((point for point in reversed(points) if point.meets_slo), None)
