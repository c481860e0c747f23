"""What the containers of text share: finding records a piece at a time, and naming their lines."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from workers.columns.column import Numbers
from workers.io.content import Content
from workers.protocol.catalog import Index
from workers.readers.framed import FramedContainer, index_of_frames
from workers.readers.scanning import check_record_sizes, too_large

BLANKS = rb"(?:\xef\xbb\xbf|[ \t\r\n])*"  # what the native scanners skip before a record

# The starts and lines of some records, and how many of the file's bytes have been scanned by then.
Scan: TypeAlias = tuple[Numbers, Numbers, int]


class TextContainer(FramedContainer):
    """Its index is from `index_of_scans`."""

    def locate(self, index: Index, record: int) -> tuple[int | None, int | None]:
        runs = index.blob.view(np.int64).reshape(-1, 2)
        first, line = runs[np.searchsorted(runs[:, 0], record, side="right") - 1].tolist()
        return int(index.numbers[record]), line + record - first


def index_of_scans(content: Content, scans: Iterable[Scan]) -> Index:
    """Its blob has a row for each run of adjacent lines: the first one's record, and its number."""
    starts, runs = [], []
    size = count = last_start = 0
    for found, lines, size in scans:
        opens = np.flatnonzero(np.diff(lines, prepend=-1) != 1)
        starts.append(found)
        runs.append(np.stack([count + opens, lines[opens]], axis=1))
        count, last_start = count + len(found), int(found[-1]) if len(found) else last_start
        if size - last_start > content.limits.record_size:
            check_record_sizes(content, np.diff(offsets := np.concatenate(starts)), offsets)  # an earlier one
            raise too_large(content, size - last_start, max(count - 1, 0), last_start)
    index = index_of_frames(np.concatenate([*starts, [size]]), content)
    return replace(index, blob=np.concatenate(runs).reshape(-1).view(np.uint8))
