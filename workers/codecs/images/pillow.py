"""The images that the native decoder doesn't read."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from workers.codecs.images import refusals, stored_numbers
from workers.columns.column import Array
from workers.common.errors import RowError
from workers.common.quiet import quietly

# Not all that Pillow knows: to read some, such as EPS, it runs other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")

# Pillow's limit on all of a PNG's text. Its limit on one chunk is 1 MiB, which colour profiles exceed.
_MOST_PNG_TEXT = 64 << 20

# libtiff gives this machine's byte order, and Pillow would swap these types' bytes all the same.
_NATIVE_ORDER = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}


class _StrictSettings:
    """The user may have changed Pillow's. We have our own pixel limit, and must refuse a cut-off image.

    The settings are the whole process's, so the last thread to leave restores them.
    """

    def __init__(self) -> None:
        self._lock, self._threads = threading.Lock(), 0

    @contextmanager
    def applied(self) -> Iterator[None]:
        from PIL import Image, ImageFile, PngImagePlugin

        with self._lock:
            ours = {
                (Image, "MAX_IMAGE_PIXELS"): None,
                (ImageFile, "LOAD_TRUNCATED_IMAGES"): False,
                (PngImagePlugin, "MAX_TEXT_CHUNK"): max(PngImagePlugin.MAX_TEXT_CHUNK, _MOST_PNG_TEXT),
            }
            if not self._threads:
                self._kept = {setting: getattr(*setting) for setting in ours}
            for setting, value in ours.items():
                setattr(*setting, value)
            self._threads += 1
        try:
            yield
        finally:
            with self._lock:
                self._threads -= 1
                if not self._threads:
                    for setting, value in self._kept.items():
                        setattr(*setting, value)


_SETTINGS = _StrictSettings()


def outline(data: bytes, mode: str, row: int) -> tuple[int, int, bool]:
    """Its height and width, and whether it is deep: one channel, whose numbers `decode` would change."""
    with _opened(data, row) as image:
        is_deep = _is_wide(image) or (mode == "P" and stored_numbers.correction(image, data) is not None)
        return image.height, image.width, is_deep


def orientation(data: bytes, row: int) -> int:
    """EXIF's, unless Pillow applies that itself. One that can't be read leaves the image as it is."""
    from PIL import ExifTags, Image

    with _opened(data, row) as image, suppress(Exception):
        # PNG's own method would decode the image.
        found = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        return found if isinstance(found, int) and image.format != "TIFF" else 1
    return 1


def decode(data: bytes, mode: str, row: int) -> Array:
    """As uint8 of shape (height, width, channels)."""
    with _verified(data, row) as image:
        size = (image.height, image.width)
        pixels = _mask(image, row) if mode == "P" else _converted(image, mode, row)
        return np.ascontiguousarray(pixels, np.uint8).reshape(*size, len(mode))


def decode_deep(data: bytes, is_brightness: bool, row: int) -> Array:
    """The stored numbers, as (height, width). As brightness, integers are scaled to run from 0 to 1."""
    with _verified(data, row) as image:
        if image.format == "JPEG2000" and (kind := refusals.jpeg2000_kind(data)):
            raise refusals.unsupported(row, kind)
        if is_brightness and image.mode != "F":
            return _sixteen_bits(image, row) / 65535
        correct = stored_numbers.correction(image, data)
        values = np.asarray(image)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        return correct(values) if correct else values


def _is_wide(image: Any) -> bool:
    return bool(image.mode.startswith(("I", "F")))


def _converted(image: Any, mode: str, row: int) -> Array:
    from PIL import Image

    if _is_wide(image):  # which Pillow would clip to white
        image = Image.fromarray((_sixteen_bits(image, row) >> 8).astype(np.uint8))
    elif image.mode == "LAB" and mode == "L":  # which Pillow converts only to colour
        image = image.convert("RGB")
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _sixteen_bits(image: Any, row: int) -> Array:
    if image.mode == "F" or not 0 <= (values := np.asarray(image)).min() <= values.max() < 2**16:
        dtype = "float32" if image.mode == "F" else "int64"
        raise RowError(
            row,
            "has floats, negative numbers or more than 16 bits, which have no set brightness. For the stored "
            f"numbers, give its Image mode='P' and dtype={dtype!r}.",
        )
    return values


def _mask(image: Any, row: int) -> Array:
    values = np.asarray(image)
    if values.ndim > 2:
        raise RowError(
            row,
            f"is an image of mode {image.mode}, and a mask (mode 'P') has one number for each pixel. Give "
            "its Image mode='RGB' or 'RGBA', and find the classes of its colours in map.",
        )
    return values != 0 if values.dtype == bool else values


@contextmanager
def _verified(data: bytes, row: int) -> Iterator[Any]:
    if data.startswith(b"\x89PNG"):
        with _opened(data, row) as image:
            image.verify()  # loading checks no chunk's CRC
    with _opened(data, row) as image:
        if image.format in ("JPEG", "MPO"):
            image.decodermaxblock = len(data)  # libjpeg can't pause within arithmetic coding
        elif image.format == "TIFF" and image.use_load_libtiff:
            *tile, (packing, *arguments) = image.tile[0]
            image.tile = [type(image.tile[0])(*tile, (_NATIVE_ORDER.get(packing, packing), *arguments))]
        yield image


@contextmanager
def _opened(data: bytes, row: int) -> Iterator[Any]:
    from PIL import Image, UnidentifiedImageError

    Image.init()
    formats, image = [name for name in _FORMATS if name in Image.OPEN], None
    with _SETTINGS.applied(), quietly():
        try:
            with Image.open(io.BytesIO(data), formats=formats) as image:
                yield image
        except (RowError, MemoryError):
            raise
        except Exception as error:  # each of its decoders has its own
            cause = None if isinstance(error, UnidentifiedImageError) else str(error)
            raise refusals.refusal(data, row, cause, is_opened=image is not None) from None
