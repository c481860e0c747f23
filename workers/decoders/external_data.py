"""The values of a TensorProto that lie in another file."""

import functools
import hashlib
import os
import re
from collections.abc import Mapping

from workers.columns.buffers import Memory
from workers.common.errors import DataError, FileError, RowError
from workers.io.files import Stamp, open_file
from workers.io.folders import below
from workers.io.stores.base import Url


def read_external(row: int, entries: Mapping[str, str], folder: str | None) -> Memory:
    """The bytes that the entries name, in a file within the folder of the tensor's own."""
    path = _confined(row, entries.get("location", ""), folder)
    try:
        with open_file(path) as file:
            size = file.stamp.size
            start = _number(row, entries, "offset", 0)
            stop = start + _number(row, entries, "length", max(size - start, 0))
            data = file.read(start, stop)
        is_intact = "checksum" not in entries or entries["checksum"].lower() == _sha1(path, file.stamp)
    except DataError as error:
        raise FileError(row, error) from None
    if not is_intact:
        raise RowError(row, f"its external data, {path}, fails its SHA-1 checksum. Copy that file again.")
    if stop > size:
        problem = f"its external data ends at byte {stop:,} of {path}, which has {size:,}. Copy it again."
        raise RowError(row, problem)
    return data


def _confined(row: int, location: str, folder: str | None) -> str:
    if folder is None:
        advice = "Read it from its own file, to find that."
        raise RowError(row, f"its values are in the file {location!r}. {advice}")
    root = folder if isinstance(folder, Url) else os.path.realpath(folder)
    is_relative = location and "\0" not in location and not os.path.isabs(location)
    if is_relative and isinstance(folder, Url):
        if not re.search(r"(^|/)\.\.(/|$)|[%?#\\]", location):  # a server may read more into those
            return below(folder, location)
    elif is_relative:
        path = os.path.realpath(os.path.join(root, location))
        if os.path.commonpath([root, path]) == root != path:
            return path
    raise RowError(
        row,
        f"its external data is at {location!r}, which is no file within {root}. Put the file there, with "
        "no link leading out, and give its location relative to that folder.",
    )


def _number(row: int, entries: Mapping[str, str], key: str, default: int) -> int:
    text = entries.get(key, "").strip()
    if text and not (text.isascii() and text.isdigit() and len(text) < 20):
        raise RowError(row, f"its external data has {key} {text!r:.40}. Give a number of bytes.")
    return int(text) if text else default


@functools.lru_cache(maxsize=1 << 16)  # of about 500 bytes each, and a miss hashes a whole file
def _sha1(path: str, stamp: Stamp) -> str:
    with open_file(path) as file:
        return hashlib.sha1(file.map().data, usedforsecurity=False).hexdigest()
