"""Text with a record on each line: JSON Lines, and any other."""

import re
from dataclasses import replace

import numpy as np

from workers.columns.buffers import Memory
from workers.common.errors import DataError
from workers.io.content import Content
from workers.native import kernels
from workers.protocol.catalog import Index
from workers.readers.framed import FramedContainer, index_of_frames
from workers.readers.scanning import too_large

BLANKS = rb"(?:\xef\xbb\xbf|[ \t\r\n])*"  # what the native scanner skips before a record
_WITHOUT_BLANKS = bytes.maketrans(b" \t", b"__")


def _recognises(content: Content) -> bool:
    return re.match(BLANKS + rb"(\{\s*[\"'}]|\Z)", content.head) is not None


class _Lines(FramedContainer):
    """Its index's blob has a row for each run of adjacent lines: the first one's record, and its number."""

    def index(self, content: Content) -> Index:
        scanner, starts, runs = kernels.LineScanner(), [], []
        size = count = last_start = 0
        for piece in content.pieces():
            found, lines = scanner.scan(self.as_scanned(piece))
            opens = np.flatnonzero(np.diff(lines, prepend=-1) != 1)
            starts.append(found)
            runs.append(np.stack([count + opens, lines[opens]], axis=1))
            size, count = size + len(piece), count + len(found)
            last_start = int(found[-1]) if len(found) else last_start
            if size - last_start > content.limits.record_size:
                raise too_large(content, size - last_start, max(count - 1, 0), last_start)
        index = index_of_frames(np.concatenate([*starts, [size]]), content)
        return replace(index, blob=np.concatenate(runs).reshape(-1).view(np.uint8))

    def as_scanned(self, piece: Memory) -> Memory:
        return piece

    def locate(self, index: Index, record: int) -> tuple[int | None, int | None]:
        runs = index.blob.view(np.int64).reshape(-1, 2)
        first, line = runs[np.searchsorted(runs[:, 0], record, side="right") - 1].tolist()
        return int(index.numbers[record]), line + record - first


class _JsonLines(_Lines):
    """A record starts at its line's first character that isn't blank, if there is one."""

    def index(self, content: Content) -> Index:
        if re.match(BLANKS + rb"\{[ \t]*[\r\n]", content.head):
            raise DataError(
                "is JSON spread over several lines, and JSON Lines has each object on one. If it is not "
                "data, leave it out with a narrower pattern. If it is, `jq -c .` rewrites it.",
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
