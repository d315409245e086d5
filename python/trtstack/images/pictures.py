"""Reads an image as a person sees it. Its size is known, and limited, before it is decoded."""

from __future__ import annotations

import binascii
import contextlib
import io
import re
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import unquote

if TYPE_CHECKING:  # Pillow is imported with the first image, so that other programs start sooner
    from PIL import Image

MAX_BYTES = 32 << 20  # of a data URL
MAX_SIDE = 1 << 15
MAX_PIXELS = 1 << 26
MAX_PROMPT_PIXELS = 1 << 28  # of all its images

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_DATA_URL = re.compile(r"\s*data:[^,]{0,256};base64,", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")
_ORIENTATION = 0x0112
# By EXIF's number: Pillow's Transpose that makes the image upright. From 5 on, the sides swap.
_TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}


@dataclass(frozen=True, eq=False, repr=False)
class Picture:
    source: bytes | Image.Image  # a file's contents, or what a caller has decoded
    width: int  # when upright
    height: int
    orientation: int
    is_rough: bool = False  # OpenAI's low detail

    def upright(self) -> Image.Image:
        """Decodes it to RGB, on white where it is transparent. Of an animation, the first frame."""
        from PIL import Image

        with _as_value_error():
            image = _open(self.source) if isinstance(self.source, bytes) else self.source
            if image.mode.startswith("I"):  # 16-bit grey, which converting would clip
                image = image.convert("I").point(lambda level: level * (1 / 257) + 0.5).convert("L")
            if image.has_transparency_data:
                paper = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(paper, image.convert("RGBA"))
            image = image.convert("RGB")
        turn = _TURNS.get(self.orientation)
        return image if turn is None else image.transpose(Image.Transpose(turn))


def open_pictures(given: Iterable[tuple[object, bool]]) -> list[Picture]:
    """Each is a data URL, a Pillow image or a Picture, and whether it may be rough."""
    pictures, pixels = [], 0
    for index, (source, is_rough) in enumerate(given):
        try:
            picture = source if isinstance(source, Picture) else _picture(source, is_rough)
        except ValueError as error:
            raise ValueError(f"image {index}: {error}") from None
        if (pixels := pixels + picture.width * picture.height) > MAX_PROMPT_PIXELS:
            raise ValueError(f"the images have more than {MAX_PROMPT_PIXELS} pixels in all")
        pictures.append(picture)
    return pictures


def _picture(given: object, is_rough: bool) -> Picture:
    from PIL import Image

    if not isinstance(given, str | Image.Image):
        raise ValueError(f"it must be a data URL or a Pillow image, not {reprlib.repr(given)}")
    source = _contents(given) if isinstance(given, str) else given
    with _as_value_error():
        image = _open(source) if isinstance(source, bytes) else source
    width, height = image.size
    if not (0 < width * height <= MAX_PIXELS and max(width, height) <= MAX_SIDE):
        raise ValueError(
            f"it is {width} by {height}, but an image has from 1 to {MAX_PIXELS} pixels, "
            f"and at most {MAX_SIDE} along a side"
        )
    if image is source:
        with _as_value_error():
            image.load()  # its file may be closed later, and a TIFF turns itself upright in this
    orientation = 1
    with contextlib.suppress(Exception):  # viewers too show an image whose EXIF is damaged
        orientation = int(Image.Image.getexif(image).get(_ORIENTATION, 1))  # PNG's own would decode
    width, height = image.size[::-1] if 5 <= orientation <= 8 else image.size
    return Picture(source, width, height, orientation, is_rough)


def _contents(url: str) -> bytes:
    if (start := _DATA_URL.match(url)) is None:
        raise ValueError(
            "nothing is fetched or opened: give a data URL, such as data:image/png;base64,..., "
            f"not {reprlib.repr(url)}"
        )
    if len(url) > MAX_BYTES:
        raise ValueError(f"its data URL has {len(url)} bytes, but the limit is {MAX_BYTES}")
    try:
        text = unquote(url[start.end() :]).translate(_URL_SAFE).rstrip("=")
        return binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
    except ValueError:
        raise ValueError("its data URL is not valid base64") from None


def _open(contents: bytes) -> Image.Image:
    from PIL import Image

    return Image.open(io.BytesIO(contents), formats=_FORMATS)


@contextlib.contextmanager
def _as_value_error() -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except UnidentifiedImageError:
        raise ValueError(f"it is in none of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ValueError(f"it has more than the limit of {MAX_PIXELS} pixels") from None
    except Exception as error:  # decoders raise many kinds
        raise ValueError(f"it cannot be decoded: {error}") from None
