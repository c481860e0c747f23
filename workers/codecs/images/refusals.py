"""Says why an image can't be decoded: it is damaged, or it is sound and the decoder lacks a feature."""

import io
import re
import struct
from contextlib import suppress

from workers.codecs.images.stored_numbers import jpeg2000_samples
from workers.common.errors import RowError

_JPEG_LONGEST_SIDE = 65_500
_JPEG_FRAMES = {
    **dict.fromkeys((0xC0, 0xC1, 0xC2, 0xC9, 0xCA), ""),
    **dict.fromkeys((0xC3, 0xCB), "a lossless JPEG"),
    **dict.fromkeys((0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF), "a hierarchical JPEG"),
    0xF7: "a JPEG-LS file",
}
_OTHER_FORMATS = {
    rb"(?s)....ftyp(hei[cx]|mif1)": "a HEIF file",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "a JPEG XL file",
    rb"\x76\x2f\x31\x01": "an OpenEXR file",
    rb"MM\0\+": "a big-endian BigTIFF",
}
_TIFF_NUMBERS = {1: "unsigned integers", 2: "signed integers", 3: "floats"}
_TIFF_UNCOMPRESSED, _TIFF_WEBP = 1, 50001


def damaged(row: int, cause: str) -> RowError:
    return RowError(row, f"is an image that is cut off or damaged: {cause}. Mend or remove the record.")


def unsupported(row: int, kind: str) -> RowError:
    advice = "Convert it to PNG, or read its bytes with a Field and decode them in map."
    return RowError(row, f"is a kind of image that is not supported: {kind}. {advice}")


def refusal(data: bytes, row: int, cause: str | None, is_opened: bool = True) -> RowError:
    """For a file that a decoder gave up on. `cause` is None if Pillow didn't recognise it."""
    if kind := _unsupported_kind(data, cause or "", is_opened):
        return unsupported(row, kind)
    if cause is not None:
        return damaged(row, cause)
    return RowError(
        row,
        f"is no image in a known format: it has {len(data):,} bytes, from {data[:12]!r}. Mend the "
        "record; or for raw pixels, give the Image a Field with dtype='uint8' and their shape.",
    )


def jpeg2000_kind(data: bytes) -> str | None:
    """What it is, if that is more than Pillow has room for."""
    channels, bits, _ = jpeg2000_samples(data)
    return (
        f"a JPEG 2000 file with {_channels(channels)} of {bits} bits" if channels > 4 or bits > 16 else None
    )


def _unsupported_kind(data: bytes, cause: str, is_opened: bool) -> str | None:
    from PIL import features

    if data.startswith(b"\xff\xd8\xff"):
        return _jpeg_kind(data, cause)
    if data.startswith((b"II*\0", b"MM\0*", b"II+\0")):
        return _tiff_kind(data, is_opened)
    if data.startswith((b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  ")):
        return jpeg2000_kind(data)
    if data.startswith(b"\x89PNG") and re.search("data too large|Too much memory", cause):
        return "a PNG with more text or a larger colour profile than Pillow's limit allows"
    if data.startswith(b"BM") and re.match("Unsupported BMP (compression|bitfields|pixel)", cause):
        return f"a BMP of a kind that Pillow lacks ({cause})"
    if data[4:12] in (b"ftypavif", b"ftypavis") and "avif" not in features.get_supported_modules():
        return "an AVIF file, which this build of Pillow lacks"
    kinds = (kind for pattern, kind in _OTHER_FORMATS.items() if re.match(pattern, data[:12]))
    return None if is_opened else next(kinds, None)


def _jpeg_kind(data: bytes, cause: str) -> str | None:
    at = 2
    while at + 10 <= len(data) and data[at] == 0xFF and data[at + 1] not in _JPEG_FRAMES:
        at += 1 if data[at + 1] == 0xFF else 2 + int.from_bytes(data[at + 2 : at + 4])
    if at + 10 > len(data) or data[at] != 0xFF:
        return None
    marker, bits, height, width, channels = struct.unpack_from(">xB2xBHHB", data, at)
    if 2 <= bits <= 16 and (bits != 8 or channels == 2):
        return f"a JPEG with {_channels(channels)} of {bits} bits"
    if max(height, width) > _JPEG_LONGEST_SIDE:
        return (
            f"a JPEG of {height:,} by {width:,} pixels, past libjpeg's limit of {_JPEG_LONGEST_SIDE:,} a side"
        )
    if height == 0 and b"\xff\xdc\0\4" in data:
        return "a JPEG that gives its height after its pixels"
    if "Fractional sampling" in cause:
        return "a JPEG with fractional subsampling"
    return _JPEG_FRAMES[marker] or None


def _tiff_kind(data: bytes, is_opened: bool) -> str | None:
    """A TIFF that has all its strips is damaged only if they fail to decompress."""
    from PIL import TiffImagePlugin as Tiff

    with suppress(Exception):  # a damaged directory raises errors of many kinds
        tags, file = Tiff.ImageFileDirectory_v2(data[: 16 if data[2] == ord("+") else 8]), io.BytesIO(data)
        file.seek(tags.next)
        tags.load(file)
        starts = tags.get(Tiff.STRIPOFFSETS) or tags[Tiff.TILEOFFSETS]
        sizes = tags.get(Tiff.STRIPBYTECOUNTS) or tags[Tiff.TILEBYTECOUNTS]
        is_whole = max(map(sum, zip(starts, sizes, strict=True))) <= len(data)
        compression, bits = (
            tags.get(Tiff.COMPRESSION, _TIFF_UNCOMPRESSED),
            tags.get(Tiff.BITSPERSAMPLE, (1,))[0],
        )
        has_size = tags[Tiff.IMAGEWIDTH] > 0 and tags[Tiff.IMAGELENGTH] > 0
        if is_whole and has_size and (not is_opened or compression in (_TIFF_UNCOMPRESSED, _TIFF_WEBP)):
            numbers = _TIFF_NUMBERS.get(tags.get(Tiff.SAMPLEFORMAT, (1,))[0], "numbers")
            return (
                f"a {'big' if data[0] == ord('M') else 'little'}-endian TIFF with "
                f"{_channels(tags.get(Tiff.SAMPLESPERPIXEL, 1))} of {bits}-bit {numbers} (photometric "
                f"{tags.get(Tiff.PHOTOMETRIC_INTERPRETATION)}, compression {compression})"
            )
    return None


def _channels(count: int) -> str:
    return f"{count:,} channel{'s' * (count != 1)}"
