"""Text with a record on each line: JSON Lines, and any other."""

import re
from collections.abc import Iterator

import numpy as np

from workers.columns.buffers import Memory
from workers.common.errors import DataError
from workers.io.content import Content
from workers.native import kernels
from workers.protocol.catalog import Index
from workers.readers.text import BLANKS, Scan, TextContainer, index_of_scans

_WITHOUT_BLANKS = bytes.maketrans(b" \t", b"__")


def _recognises(content: Content) -> bool:
    return re.match(BLANKS + rb"(\{\s*[\"'}]|\Z)", content.head) is not None


class _Lines(TextContainer):
    def index(self, content: Content) -> Index:
        return index_of_scans(content, self._scans(content))

    def _scans(self, content: Content) -> Iterator[Scan]:
        scanner, size = kernels.LineScanner(), 0
        for piece in content.pieces():
            yield *scanner.scan(self.as_scanned(piece)), (size := size + len(piece))

    def as_scanned(self, piece: Memory) -> Memory:
        return piece


class _JsonLines(_Lines):
    """A record starts at its line's first character that isn't blank, if there is one."""

    def index(self, content: Content) -> Index:
        if re.match(BLANKS + rb"\{[ \t]*[\r\n]", content.head):
            raise DataError(
                "is JSON spread over several lines, and JSON Lines has each object on one. If it is not "
                "data, leave it out with a narrower pattern. If it is, `jq -c .` rewrites it, and "
                "`jq .KEY` takes out an array of records that it has under a key.",
                path=content.path,
            )
        return super().index(content)


class _RawLines(_Lines):
    """Every line that isn't empty is a record, with all its blanks."""

    def as_scanned(self, piece: Memory) -> Memory:
        return np.frombuffer(piece.tobytes().translate(_WITHOUT_BLANKS), np.uint8)


JSON_LINES = _JsonLines("jsonl", kernels.Framing.LINE, _recognises, lambda payloads: ["json"])
# Its records start elsewhere, so it has indexes of its own. It is never detected.
RAW_LINES = _RawLines("jsonl/raw", kernels.Framing.LINE, lambda content: False, lambda payloads: ["raw"])
