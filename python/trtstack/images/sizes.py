"""The sizes to which each family's processor scales an image, by transformers' arithmetic."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from trtstack.images.pictures import Picture

Size = tuple[int, int]  # width and height

_LARGEST_TILED_SIDE = 4096
_ROUGH_AREA_TOKENS, _ROUGH_BUDGET = 256, 70


class Scaling(NamedTuple):
    """An image is resized to each of `steps` in turn. The tower gets the last."""

    steps: list[Size]
    grid: Size = (0, 0)  # the tiles of the step before that, which it gets first


@dataclass(frozen=True)
class Square:
    token_size: int
    side: int

    def __call__(self, picture: Picture) -> Scaling:
        return Scaling([(self.side, self.side)])


@dataclass(frozen=True)
class Area:
    """Whole tokens nearest to the image's own size, unless that is too small or too large."""

    token_size: int
    min_pixels: int
    max_pixels: int

    def __call__(self, picture: Picture) -> Scaling:
        unit, sides, most = self.token_size, (picture.width, picture.height), self.max_pixels
        most = min(most, _ROUGH_AREA_TOKENS * unit**2) if picture.is_rough else most
        columns, rows = (round(side / unit) for side in sides)
        if columns * rows * unit**2 > most:
            shrink = math.sqrt(math.prod(sides) / most)
            columns, rows = (math.floor(side / shrink / unit) for side in sides)
        elif columns * rows * unit**2 < (fewest := min(self.min_pixels, most)):
            growth = math.sqrt(fewest / math.prod(sides))
            columns, rows = (math.ceil(side * growth / unit) for side in sides)
        return _within(columns, rows, most // unit**2, unit)


@dataclass(frozen=True)
class Budget:
    """As many whole tokens as the budget has room for, in the image's shape."""

    token_size: int
    max_tokens: int

    def __call__(self, picture: Picture) -> Scaling:
        unit, sides = self.token_size, (picture.width, picture.height)
        most = min(self.max_tokens, _ROUGH_BUDGET) if picture.is_rough else self.max_tokens
        factor = math.sqrt(most * unit**2 / math.prod(sides))
        columns, rows = (math.floor(factor * side / unit) for side in sides)
        return _within(columns, rows, most, unit)


def _within(columns: int, rows: int, most: int, unit: int) -> Scaling:
    """A thin strip keeps one token of its short side, and gives way along the other."""
    short = min(max(1, min(columns, rows)), math.isqrt(most))
    long = min(max(1, columns, rows), most // short)
    columns, rows = (long, short) if columns >= rows else (short, long)
    return Scaling([(columns * unit, rows * unit)])


@dataclass(frozen=True)
class Tiles:
    """The longer side is scaled to `longest_edge`, and both are stretched to whole tiles."""

    token_size: int
    side: int
    longest_edge: int
    splits: bool

    def __call__(self, picture: Picture) -> Scaling:
        first = _with_longer_side((picture.width, picture.height), self.longest_edge, multiple=2)
        if max(first) > _LARGEST_TILED_SIDE:
            first = _with_longer_side(first, _LARGEST_TILED_SIDE, multiple=1)
        tile = self.side, self.side
        if picture.is_rough or not self.splits:
            return Scaling([first, tile])
        whole = _with_longer_side(first, max(first) + -max(first) % self.side, self.side)
        grid = whole[0] // self.side, whole[1] // self.side
        return Scaling([first, tile]) if whole == tile else Scaling([first, whole, tile], grid)


def _with_longer_side(size: Size, longer: int, multiple: int) -> Size:
    """The other side is rounded up to a `multiple`."""
    ratio = size[0] / size[1]
    shorter = max(1, int(longer / ratio if ratio >= 1 else longer * ratio))
    shorter += -shorter % multiple
    return (longer, shorter) if ratio >= 1 else (shorter, longer)


SIZINGS = {"square": Square, "area": Area, "budget": Budget, "tiles": Tiles}
