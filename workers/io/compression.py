"""The encodings that wrap a whole file, and so allow no seeking.

A file may be several streams joined end to end, as `cat`, pbzip2, pzstd and bgzip make. Python's own readers
take a damaged stream after the first for the end of the file, so here the streams are stepped through.
"""

import codecs
import importlib
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from workers.common.errors import LoaderError

# Cached indexes store these names.
_SIGNATURES = {
    "gzip": rb"\x1f\x8b\x08",
    "zlib": rb"\x78[\x01\x5e\x9c\xda]|\x68[\x05\x43\x81\xde]|\x58[\x09\x47\x85\xc3]|\x48[\x0d\x4b\x89\xc7]",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18",
    "bzip2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ\x00",
    "UTF-16": rb"\xff\xfe|\xfe\xff",  # as Windows PowerShell and Notepad's "Unicode" save text
}
_SKIPPABLE_FRAME = rb"[\x50-\x5f]\x2a\x4d\x18"  # of zstd and lz4 alike

# A decompressor copies the input that is left when its stream ends, so it is given little at a time.
_INPUT_BYTES, _OUTPUT_BYTES = 64 << 10, 1 << 20
_TAPE_BLOCK = 512
_LARGEST_ZSTD_WINDOW_LOG = 31

# What a library's message means, where that isn't damage.
_OTHER_CAUSES = {
    "Dictionary mismatch": (
        "was compressed with a zstd dictionary, which isn't supported. Decompress it with `zstd -d -D "
        "DICTIONARY`, and use that copy"
    ),
    "Frame requires too much memory": (
        "has a zstd window of over 2 GiB, which is more than zstd can read. Compress it with a smaller one"
    ),
    "Invalid or unsupported options": (
        "uses an xz filter that Python's lzma lacks. Decompress it with `xz -d`, and use that copy"
    ),
    "frameType_unknown": (
        "has bytes that begin no lz4 frame. If `lz4 -t` accepts it, it is padded or in the legacy format, "
        "which isn't supported: use a copy that `lz4 -d` has decompressed. If not, copy or write it again"
    ),
    "Allocation error": "needs more memory for its zstd window than is free. Compress it without --long",
}


class CompressionError(Exception):
    """Its text goes on from the name of the file, and ends with a remedy."""


def compression_of(head: bytes) -> str:
    """Empty for none. A plain file may have such a signature by chance, so formats are tried first."""
    start = 0
    while re.match(_SKIPPABLE_FRAME, head[start : start + 4]):
        start += 8 + int.from_bytes(head[start + 4 : start + 8], "little")
    found = (name for name, signature in _SIGNATURES.items() if re.match(signature, head[start:]))
    return next(found, "zstd" if start else "")


def may_be_text(head: bytes) -> bool:
    """Whether its signature is one that a text file could open with."""
    return re.match(rb"(?!BZh[1-9]1AY&SY|\x28\xb5|.\x2a\x4d\x18)[ -~][ -~\t\r]", head) is not None


def decompressed(name: str, source: io.BufferedIOBase) -> Iterator[bytes]:
    """In pieces of bounded size. Raises a CompressionError unless whole streams fill the source."""
    pieces: Iterator[bytes]
    if name == "UTF-16":
        pieces = map(str.encode, codecs.iterdecode(_pieces_of(source, _INPUT_BYTES), "utf-16"))
    elif name == "lz4":  # pyarrow steps through its frames rightly
        pieces = _pieces_of(__import__("pyarrow").CompressedInputStream(source, name), _OUTPUT_BYTES)
    else:
        pieces = _streams(name, _maker_of_decompressors(name), source)
    try:
        yield from filter(None, pieces)
    except (LoaderError, MemoryError):
        raise
    except Exception as error:  # each library has its own
        damage = f"is cut off or damaged: it can't be read as {name} ({error}). Copy or write it again"
        problem = next((cause for sign, cause in _OTHER_CAUSES.items() if sign in str(error)), damage)
        raise CompressionError(f"{problem}.") from None


def _pieces_of(source: io.BufferedIOBase, size: int) -> Iterator[bytes]:
    """Each is what one read gives, so that little is fetched for the start of a file."""
    return iter(lambda: source.read1(size), b"")


def _streams(name: str, make: Callable[[], Any], source: io.BufferedIOBase) -> Iterator[bytes]:
    decompressor = None
    position = start = zeros = 0  # `zeros` lie just before `start`, where the next stream should begin
    for data in _pieces_of(source, _INPUT_BYTES):
        position += len(data)
        while data:
            if decompressor is None:
                zeros += len(data) - len(data := data.lstrip(b"\0"))
                if not data:
                    break
                start = position - len(data)
                _check_padding(name, zeros, start, is_last=False)
                decompressor, zeros = make(), 0
            yield decompressor.decompress(data, _OUTPUT_BYTES)
            while not (decompressor.eof or decompressor.needs_input):
                yield decompressor.decompress(b"", _OUTPUT_BYTES)
            data, decompressor = (decompressor.unused_data, None) if decompressor.eof else (b"", decompressor)
    if decompressor is not None:
        raise EOFError(f"the stream from byte {start:,} has no end")
    _check_padding(name, zeros, position, is_last=True)


def _check_padding(name: str, zeros: int, stop: int, is_last: bool) -> None:
    """xz defines padding, gzip allows it at the end, and tar programs fill their last block after any codec.

    Other zeros stand where a stream was lost.
    """
    is_defined = zeros % 4 == 0 if name == "xz" else name == "gzip" and is_last
    if zeros and not is_defined and stop % _TAPE_BLOCK:
        raise ValueError(f"it has zeros in place of a stream at byte {stop - zeros:,}")


def _maker_of_decompressors(name: str) -> Callable[[], Any]:
    """The modules are imported late, as a Python may have been built without some."""
    if name == "bzip2":
        import bz2

        return bz2.BZ2Decompressor
    if name == "xz":
        import lzma

        return lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ)
    if name == "zstd":
        zstd = importlib.import_module(
            "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        )
        options = {zstd.DecompressionParameter.window_log_max: _LARGEST_ZSTD_WINDOW_LOG}
        return lambda: zstd.ZstdDecompressor(options=options)
    return _Inflater


class _Inflater:
    """For gzip and zlib, with the interface of the other decompressors."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # which takes either header
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        piece = self._stream.decompress(self._stream.unconsumed_tail + data, max_length)
        self.needs_input = len(piece) < max_length
        self.eof, self.unused_data = self._stream.eof, self._stream.unused_data
        return piece
