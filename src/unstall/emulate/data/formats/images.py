"""JPEG and PNG: one greyscale image of noise in a file."""

from __future__ import annotations

import io
import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unstall.common import extras
from unstall.emulate.data.content import Draft

_JPEG_END, _PNG_END = b"\xff\xd9", b"IEND\xaeB`\x82"


@cache
def _pillow(module: str) -> Any:
    return extras.need(f"PIL.{module}", "formats", "An image dataset")


def write_image(draft: Draft) -> None:
    """Values from 0 to 254, as DLIO's."""
    pixels = draft.content.take(math.prod(draft.shape))
    pixels -= pixels == 255
    # Deflate gains nothing on noise, and ends up storing it as level 0 does at once.
    options = {"compress_level": 0} if draft.dataset.format == "png" else {}
    _pillow("Image").fromarray(pixels.reshape(draft.shape)).save(draft.out, draft.dataset.format, **options)


def is_whole_jpeg(data: memoryview) -> bool:
    """Whether its end mark is there. Some cameras write a little after it."""
    return data[-2:] == _JPEG_END or _JPEG_END in data[-1024:].tobytes()


def is_whole_png(data: memoryview) -> bool:
    """Whether its last chunk is there."""
    return data[-8:] == _PNG_END or _PNG_END in data[-1024:].tobytes()


def decode_jpeg(data: memoryview) -> NDArray[Any]:
    """Without Image.open, which warns of images as large as some workloads ask for."""
    return np.asarray(_pillow("JpegImagePlugin").JpegImageFile(io.BytesIO(data)))


def decode_png(data: memoryview) -> NDArray[Any]:
    """As `decode_jpeg`."""
    return np.asarray(_pillow("PngImagePlugin").PngImageFile(io.BytesIO(data)))
