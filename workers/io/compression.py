"""Encodings that wrap a whole file, and so allow no seeking."""

import codecs
import io
import re
from collections.abc import Callable
from typing import Any, NamedTuple


class _Codec(NamedTuple):
    signature: bytes  # a pattern
    open: Callable[[io.BufferedReader], Any]  # gives a file of the decoded bytes


def _standard(module: str) -> Callable[[io.BufferedReader], Any]:
    return lambda raw: __import__(module).open(raw)


def _arrows(name: str) -> Callable[[io.BufferedReader], Any]:
    return lambda raw: __import__("pyarrow").CompressedInputStream(raw, name)


_CODECS = {
    "gzip": _Codec(rb"\x1f\x8b\x08", _standard("gzip")),
    "zlib": _Codec(
        rb"\x78[\x01\x5e\x9c\xda]|\x68[\x05\x43\x81\xde]|\x58[\x09\x47\x85\xc3]|\x48[\x0d\x4b\x89\xc7]",
        _arrows("gzip"),
    ),
    "zstd": _Codec(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _arrows("zstd")),
    "lz4": _Codec(rb"\x04\x22\x4d\x18", _arrows("lz4")),
    "bzip2": _Codec(rb"BZh[1-9]", _standard("bz2")),
    "xz": _Codec(rb"\xfd7zXZ\x00", _standard("lzma")),
    # As PowerShell saves text. Like a compression, it is read from the start, and indexes store this name.
    "UTF-16": _Codec(rb"\xff\xfe|\xfe\xff", lambda raw: codecs.EncodedFile(raw, "utf-8", "utf-16")),
}


def compression_of(head: bytes) -> str:
    """Empty for none. A plain file may have such a signature by chance, so formats are tried first."""
    return next((name for name, codec in _CODECS.items() if re.match(codec.signature, head)), "")


def decompressing(name: str, raw: io.BufferedReader) -> Any:
    return _CODECS[name].open(raw)
