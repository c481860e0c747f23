"""Encodings that wrap a whole file, and so allow no seeking. Cached indexes store their names."""

import codecs
import io
import re
from typing import Any

_SIGNATURES = {
    "gzip": rb"\x1f\x8b\x08",
    "zlib": rb"\x78[\x01\x5e\x9c\xda]|\x68[\x05\x43\x81\xde]|\x58[\x09\x47\x85\xc3]|\x48[\x0d\x4b\x89\xc7]",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
    "bzip2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ\x00",
    "UTF-16": rb"\xff\xfe|\xfe\xff",  # as Windows PowerShell and Notepad's "Unicode" save text
}
_STANDARD_MODULES = {"gzip": "gzip", "bzip2": "bz2", "xz": "lzma"}


def compression_of(head: bytes) -> str:
    """Empty for none. A plain file may have such a signature by chance, so formats are tried first."""
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, head)), "")


def decompressing(name: str, raw: io.BufferedReader) -> Any:
    if name == "UTF-16":
        return codecs.EncodedFile(raw, "utf-8", "utf-16")
    if name in _STANDARD_MODULES:
        return __import__(_STANDARD_MODULES[name]).open(raw)
    return __import__("pyarrow").CompressedInputStream(raw, "gzip" if name == "zlib" else name)
