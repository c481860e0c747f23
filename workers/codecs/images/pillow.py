"""The images that the native decoder doesn't read."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from workers.columns.column import Array
from workers.common.errors import RowError
from workers.common.quiet import quietly

# Not all that Pillow knows: to read some, such as EPS, it runs other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")


class _StrictSettings:
    """The user may have changed Pillow's. We have our own pixel limit, and must refuse a cut-off image.

    The settings are the whole process's, so the last thread to leave restores them.
    """

    def __init__(self) -> None:
        self._lock, self._threads = threading.Lock(), 0

    @contextmanager
    def applied(self, image: Any, image_file: Any) -> Iterator[None]:
        with self._lock:
            if not self._threads:
                self._kept = image.MAX_IMAGE_PIXELS, image_file.LOAD_TRUNCATED_IMAGES
            image.MAX_IMAGE_PIXELS, image_file.LOAD_TRUNCATED_IMAGES = None, False
            self._threads += 1
        try:
            yield
        finally:
            with self._lock:
                self._threads -= 1
                if not self._threads:
                    image.MAX_IMAGE_PIXELS, image_file.LOAD_TRUNCATED_IMAGES = self._kept


_SETTINGS = _StrictSettings()


def size_of(data: bytes, row: int) -> tuple[int, int]:
    with _opened(data, row) as image:
        return image.height, image.width


def decode(data: bytes, mode: str, row: int) -> Array:
    """As (height, width, channels)."""
    with _opened(data, row) as image:
        if image.format == "PNG":
            image.verify()  # loading checks no chunk's CRC
    with _opened(data, row) as image:
        size = (image.height, image.width)
        pixels = _as_numbers(image, row) if mode == "P" else _converted(image, mode, row)
        return np.ascontiguousarray(pixels, np.uint8).reshape(*size, len(mode))


def _converted(image: Any, mode: str, row: int) -> Array:
    from PIL import Image

    if image.mode.startswith(("I", "F")):  # which Pillow would clip to white
        if image.mode == "F" or not 0 <= (values := np.asarray(image)).min() <= values.max() < 2**16:
            problem = "has floats or more than 16 bits, which have no set brightness. Decode it in map."
            raise RowError(row, problem)
        image = Image.fromarray((values >> 8).astype(np.uint8))
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _as_numbers(image: Any, row: int) -> Array:
    values = np.asarray(image)
    if values.ndim > 2 or values.dtype.kind == "f" or not 0 <= values.min() <= values.max() <= 255:
        raise RowError(
            row,
            f"is an image of mode {image.mode}, and a mask (mode 'P') has one number up to 255 for each "
            "pixel. Give its Image another mode, or decode it in map.",
        )
    return values != 0 if values.dtype == bool else values


@contextmanager
def _opened(data: bytes, row: int) -> Iterator[Any]:
    from PIL import Image, ImageFile, UnidentifiedImageError

    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    with _SETTINGS.applied(Image, ImageFile), quietly():
        try:
            with Image.open(io.BytesIO(data), formats=formats) as image:
                yield image
        except (RowError, MemoryError):
            raise
        except UnidentifiedImageError:
            raise RowError(
                row,
                f"is no image in a known format: it has {len(data):,} bytes, from {data[:12]!r}. Mend the "
                "record; or for raw pixels, give the Image a Field with dtype='uint8' and their shape.",
            ) from None
        except Exception as error:  # each of its decoders has its own
            raise damaged(row, str(error)) from None


def damaged(row: int, cause: str) -> RowError:
    return RowError(row, f"is an image that is cut off or damaged: {cause}. Mend or remove the record.")
