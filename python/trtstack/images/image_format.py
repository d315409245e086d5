"""Where a model's images stand in its prompt, and the pixels that stand there."""

import itertools
from collections.abc import Iterator, Sequence

from trtstack.engine import Engine
from trtstack.executor import Image
from trtstack.images.pictures import Picture
from trtstack.images.sizes import SIZINGS, Scaling, Tiles
from trtstack.text import Tokenizer, TooManyTokens

NO_TOWER = "this engine has no vision tower, and takes no images"
_AROUND_TILE = "<fake_token_around_image>"


class ImageFormat:
    """Follows `images` in an engine's config.json. Thread-safe."""

    def __init__(self, engine: Engine) -> None:
        try:
            settings = dict(engine.config["images"])
            self._placeholder = int(settings.pop("placeholder"))
            self._token = int(settings.pop("token"))
            self._marks = [int(mark) for mark in settings.pop("marks", ())]  # before and after
            self._margin = str(settings.pop("margin", ""))
            self._resample = int(settings.pop("resample"))
            self._token_size = int(settings["token_size"])
            self._scaling_of = SIZINGS[settings.pop("sizing")](**settings)
        except (KeyError, TypeError, ValueError) as error:
            raise engine.damaged(f"images in config.json is not valid ({error})") from None

    def expand(
        self, text: str, pictures: Sequence[Picture], tokenizer: Tokenizer, max_tokens: int | None
    ) -> str:
        """Each placeholder gives way to the tokens of an image. Nothing is decoded."""
        placeholder = tokenizer.decode([self._placeholder])
        first, *rest = text.split(placeholder) if placeholder else [text]
        if len(rest) != len(pictures):
            raise ValueError(
                f"there are {len(pictures)} images, but the prompt has {len(rest)} of their "
                f"placeholder, {placeholder!r}"
            )
        scalings = [self._scaling_of(picture) for picture in pictures]
        if max_tokens is not None and (count := sum(self._counts(scalings))) > max_tokens:
            raise TooManyTokens(f"{count} in its images alone", max_tokens)
        spelled = (self._spell(scaling, tokenizer) for scaling in scalings)
        return first + "".join(image + after for image, after in zip(spelled, rest, strict=True))

    def work_of(self, pictures: Sequence[Picture]) -> int:
        """The pixels that `place` would decode and make."""
        steps = (size for picture in pictures for size in self._scaling_of(picture).steps)
        return sum(p.width * p.height for p in pictures) + sum(w * h for w, h in steps)

    def place(self, token_ids: Sequence[int], pictures: Sequence[Picture]) -> list[Image]:
        """Decodes them, for a prompt that has been expanded."""
        scalings = [self._scaling_of(picture) for picture in pictures]
        starts = iter(self._starts(token_ids, self._counts(scalings)))
        images = []
        for index, (picture, scaling) in enumerate(zip(pictures, scalings, strict=True)):
            try:
                images += list(self._tiles(picture, scaling, starts))
            except ValueError as error:
                raise ValueError(f"image {index}: {error}") from None
        return images

    def _count(self, scaling: Scaling) -> int:
        """The tokens of each tile."""
        width, height = scaling.steps[-1]
        return width * height // self._token_size**2

    def _counts(self, scalings: Sequence[Scaling]) -> list[int]:
        return [self._count(s) for s in scalings for _ in range(s.grid[0] * s.grid[1] + 1)]

    def _spell(self, scaling: Scaling, tokenizer: Tokenizer) -> str:
        tokens = tokenizer.decode([self._token]) * self._count(scaling)
        if not isinstance(self._scaling_of, Tiles):
            marks = [tokenizer.decode([mark]) for mark in self._marks]
            return self._margin + (tokens.join(marks) if marks else tokens) + self._margin
        columns, rows = (range(1, count + 1) for count in scaling.grid)
        lines = ["".join(f"{_AROUND_TILE}<row_{y}_col_{x}>{tokens}" for x in columns) for y in rows]
        whole = f"{_AROUND_TILE}<global-img>{tokens}{_AROUND_TILE}"
        return "\n".join([*lines, "", whole]) if lines else whole

    def _starts(self, token_ids: Sequence[int], counts: Sequence[int]) -> list[int]:
        places = [place for place, token in enumerate(token_ids) if token == self._token]
        runs = list(itertools.pairwise(itertools.accumulate(counts, initial=0)))
        if len(places) != sum(counts):
            raise ValueError(
                f"the images make {sum(counts)} tokens of id {self._token}, "
                f"but the prompt has {len(places)}"
            )
        if any(places[end - 1] - places[first] != end - 1 - first for first, end in runs):
            raise ValueError("the prompt has other tokens among those of an image")
        return [places[first] for first, _ in runs]

    def _tiles(self, picture: Picture, scaling: Scaling, starts: Iterator[int]) -> Iterator[Image]:
        image, (width, height), (columns, rows) = picture.upright(), scaling.steps[-1], scaling.grid
        for size in scaling.steps[:-1]:
            image = image.resize(size, self._resample)
        for y, x in itertools.product(range(rows), range(columns)):
            tile = image.crop((x * width, y * height, (x + 1) * width, (y + 1) * height))
            yield Image(next(starts), width, height, tile.tobytes())
        whole = image.resize((width, height), self._resample)
        yield Image(next(starts), width, height, whole.tobytes())
