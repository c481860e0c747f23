"""A sound image is read, or is called unsupported. Only a damaged one is called damaged."""

import io
import struct
import zipfile
import zlib
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image as Pillow
from PIL import PngImagePlugin

from loader import DataError, Dataset, Image
from tests.fixtures.record_images import ARCHIVE
from tests.images import dataset_of, encoded, opened, scene
from workers.native import kernels

FILES = zipfile.ZipFile(ARCHIVE)
PHOTO = Pillow.fromarray(scene(12, 16))
JPEG = encoded(PHOTO)
FRAME = JPEG.index(b"\xff\xc0")


def read(data, mode="RGB"):
    return dataset_of([data], Image("data", mode=mode))[0]["image"]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000"])
def test_every_mode_that_pillow_writes_is_read_in_every_mode_of_ours(format):
    files = []
    for stored in sorted(set(Pillow.MODES) - {"F"}):
        with suppress(OSError, ValueError):  # the format has no such mode
            files.append(encoded(PHOTO.convert(stored), format, compression="tiff_lzw"))
    assert len(files) >= 4
    for data in files:
        rgb = read(data)
        assert np.array_equal(read(data, "RGBA")[..., :3], rgb)
        assert abs(read(data, "L")[..., 0] - rgb @ (0.299, 0.587, 0.114)).max() < 2


def test_a_lab_tiff_is_as_grey_as_its_colours():
    data = encoded(PHOTO.convert("LAB"), "TIFF")
    assert np.array_equal(read(data, "L")[..., 0], opened(data).convert("L"))


def test_a_png_with_a_large_profile_or_comment_is_read_and_pillows_limit_is_restored():
    text, limit = PngImagePlugin.PngInfo(), PngImagePlugin.MAX_TEXT_CHUNK
    text.add_text("history", "x" * 2 * limit, zip=True)
    for options in ({"icc_profile": bytes(2 * limit)}, {"pnginfo": text}):
        assert np.array_equal(read(encoded(PHOTO, "PNG", **options)), PHOTO)
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


def test_an_arithmetic_jpeg_is_read_past_pillows_first_block():
    data = FILES.read("arithmetic.jpg")
    comment = 65536 - len(data) + 10
    longer = data[:2] + b"\xff\xfe" + struct.pack(">H", comment + 2) + bytes(comment) + data[2:]
    assert np.array_equal(read(longer), opened(FILES.read("huffman.jpg")))


def with_text(size):
    png, chunk = encoded(PHOTO, "PNG"), b"zTXtnote\0\0" + zlib.compress(bytes(size), 1)
    return (
        png[:33] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:]
    )


def with_scans(count):
    scan = JPEG.index(b"\xff\xda")
    return JPEG[:scan] + JPEG[scan:-2] * count + JPEG[-2:]


def with_frame(start, replacement):
    return JPEG[: FRAME + start] + replacement + JPEG[FRAME + start + len(replacement) :]


def as_bmp_of_png():
    bmp, png = encoded(PHOTO, "BMP"), encoded(PHOTO, "PNG")
    return bmp[:30] + struct.pack("<II", 5, len(png)) + bmp[38:54] + png


UNSUPPORTED = {
    "64-bit floats": lambda: FILES.read("unsupported/float64.tif"),
    "13 channels": lambda: FILES.read("unsupported/bands.tif"),
    "1 channel of 12 bits": lambda: FILES.read("unsupported/12-bits.jpg"),
    "Pillow's limit": lambda: with_text(65 << 20),
    "501 scans, past the limit of 500": lambda: with_scans(501),
    "limit of 65,500 a side": lambda: with_frame(7, b"\xff\xff"),
    "height after its pixels": lambda: with_frame(5, b"\0\0")[:-2] + b"\xff\xdc\0\4\0\x0c\xff\xd9",
    "hierarchical": lambda: with_frame(1, b"\xc5"),
    "BMP compression": as_bmp_of_png,
    "HEIF": lambda: b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
}


@pytest.mark.parametrize("kind", UNSUPPORTED)
def test_an_unsupported_image_is_named_for_what_it_is(kind):
    with pytest.raises(DataError, match=f"record 0, field 'image': .* not supported: .*{kind}"):
        read(UNSUPPORTED[kind]())


@pytest.mark.parametrize("name", [name for name in FILES.namelist() if name.startswith("unsupported/")])
def test_other_writers_sound_files_are_not_called_damaged(name):
    with pytest.raises(DataError, match="not supported") as refused:
        dataset_of([FILES.read(name)], Image("data", mode="L", dtype="int64"))[0]
    assert "damaged" not in str(refused.value)


def test_the_bytes_of_an_unsupported_image_can_be_decoded_in_map():
    def decode(record):
        data = record["data"]
        return {"image": np.asarray(Pillow.open(io.BytesIO(data[54:])))}

    assert np.array_equal(Dataset.from_arrays({"data": [as_bmp_of_png()]}).map(decode)[0]["image"], PHOTO)


def test_a_damaged_tiff_is_still_called_damaged():
    plain, packed = encoded(PHOTO, "TIFF"), FILES.read("numbers/uint16-16-little-zlib.tif")
    for data in (plain[:-20], packed[:-20], packed[:-60] + bytes(60)):
        with pytest.raises(DataError, match="cut off or damaged"):
            read(data)


def test_pillow_refuses_a_jpeg_in_the_same_words(monkeypatch):
    monkeypatch.setattr(kernels, "has_jpeg_decoder", lambda: False)
    monkeypatch.setattr("workers.codecs.images.forms._say_how_to_be_faster", lambda: None)
    with pytest.raises(DataError, match="limit of 65,500 a side"):
        read(UNSUPPORTED["limit of 65,500 a side"]())
