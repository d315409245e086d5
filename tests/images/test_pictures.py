"""Image files read as people see them, and are limited before they are decoded."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from support.vision import data_url, picture
from trtstack.images import open_pictures


def opened(source):
    [only] = open_pictures([(source, False)])
    return only


def seen(source):
    image = (found := opened(source)).upright()
    assert image.size == (found.width, found.height)
    return np.asarray(image).astype(int)


def as_url(contents):
    return f"data:image/png;base64,{base64.b64encode(contents).decode()}"


def contents_of(url):
    return base64.b64decode(url.partition(",")[2])


def png_header(width, height):
    """It has no pixels, so decoding it would fail in another way."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    head = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return as_url(b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT"))


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation(form):
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        url = data_url(picture(12, 7), form, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(contents_of(url))))
        assert expected.size == ((7, 12) if orientation > 4 else (12, 7))
        assert np.array_equal(seen(Image.open(io.BytesIO(contents_of(url)))), expected)
        assert form == "TIFF" or np.array_equal(seen(url), expected)


def _palette():
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([0, 0, 0, 200, 10, 30])
    return image


@pytest.mark.parametrize(
    ("image", "options", "expected"),
    [
        (
            Image.frombytes("RGBA", (2, 1), bytes([0, 0, 0, 0, 0, 0, 255, 128])),
            {},
            [[255] * 3, [127, 127, 255]],
        ),
        (Image.frombytes("LA", (2, 1), bytes([0, 0, 9, 255])), {}, [[255] * 3, [9] * 3]),
        (Image.frombytes("L", (2, 1), bytes([3, 9])), {"transparency": 3}, [[255] * 3, [9] * 3]),
        (_palette(), {}, [[0, 0, 0], [200, 10, 30]]),
        (_palette(), {"transparency": 0}, [[255] * 3, [200, 10, 30]]),
        (_palette(), {"form": "GIF", "transparency": 0}, [[255] * 3, [200, 10, 30]]),
        (_palette(), {"form": "BMP"}, [[0, 0, 0], [200, 10, 30]]),
        (Image.frombytes("1", (2, 1), b"\x40"), {}, [[0] * 3, [255] * 3]),
        (Image.fromarray(np.array([[257 * 100, 65535]], np.uint16)), {}, [[100] * 3, [255] * 3]),
        (Image.new("CMYK", (2, 1), (0, 255, 255, 0)), {"form": "JPEG"}, [[255, 0, 0]] * 2),
    ],
)
def test_kinds_of_pixel(image, options, expected):
    assert np.abs(seen(data_url(image, **options))[0] - expected).max() <= 1


def test_spellings_of_a_data_url():
    contents = contents_of(data_url(image := picture(9, 8)))
    for url in (
        f"data:image/jpeg;base64,{base64.encodebytes(contents).decode()}",  # mislabelled, in lines
        f"DATA:;charset=utf-8;BASE64,{base64.urlsafe_b64encode(contents).decode().rstrip('=')}",
        as_url(contents).replace("+", "%2B").replace("=", "%3D"),
    ):
        assert np.array_equal(seen(url), image)


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("https:cat.png", "nothing is fetched"),
        ("file:cat.png", "nothing is fetched"),
        ("cat.png", "nothing is fetched"),
        (b"bytes", "a data URL or a Pillow image"),
        ("data:image/png;base64,not*base64", "not valid base64"),
        (as_url(b"<svg/>"), "none of the formats PNG, JPEG"),
        (as_url(b""), "none of the formats"),
        (png_header(8200, 8200), "8200 by 8200, but"),
        (png_header(30000, 30000), "more than the limit of 67108864 pixels"),
        (png_header(40000, 1), "32768 along a side"),
        (Image.new("RGB", (0, 5)), "0 by 5"),
    ],
    ids=lambda value: str(value)[:24] if isinstance(value, str) else "",
)
def test_refusals_before_decoding(source, fault):
    with pytest.raises(ValueError, match=f"image 0: .*{fault}"):
        opened(source)


def test_limits_of_bytes_and_of_a_whole_prompt():
    with pytest.raises(ValueError, match="but the limit is 33554432"):
        opened(as_url(b"") + "A" * (32 << 20))
    with pytest.raises(ValueError, match="268435456 pixels in all"):
        open_pictures([(png_header(8000, 8000), False)] * 5)


def test_a_file_that_is_cut_short():
    contents = contents_of(data_url(picture(90, 80)))
    with pytest.raises(ValueError, match="cannot be decoded"):
        opened(as_url(contents[: len(contents) // 2])).upright()
