"""The .idx files that lie beside RecordIO and TFRecord files.

One that is sound saves scanning a large file. It never changes which records are read, or their order.
"""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from workers.columns.column import Numbers
from workers.common.quiet import quietly
from workers.io.content import Content
from workers.io.files import open_file
from workers.io.folders import look, name_of, sibling
from workers.native import kernels
from workers.protocol.catalog import Index
from workers.readers.framed import FramedContainer, index_of_frames

# Smaller files are scanned in about the time that a sample would take, and that checks every line.
_LARGEST_SCANNED, _LARGEST_FETCHED = 64 << 20, 4 << 20
_SPREAD_CHECKS, _LARGEST_CHECKED = 32, 4


@dataclass(frozen=True)
class IndexedContainer(FramedContainer):
    """`listed_offsets` takes an .idx file's rows and the data's size, and says too if they seem complete."""

    listed_offsets: Callable[[Numbers, int], tuple[Numbers, bool]]

    def index(self, content: Content) -> Index:
        largest_scanned = _LARGEST_FETCHED if content.file.is_remote else _LARGEST_SCANNED
        is_large = content.file.stamp.size > largest_scanned
        is_worth_finding = content.is_mappable or (is_large and not content.compression)
        if not is_worth_finding or (path := _beside(content.path)) is None:
            return super().index(content)
        with open_file(path) as file:
            companion = (name_of(path), file.digest.hex())
            rows = _rows(file.map().tobytes()) if file.stamp.size <= content.limits.record_size else None
        starts, is_complete = (None, False) if rows is None else self.listed_offsets(rows, content.size)
        if is_large and is_complete and starts is not None:
            offsets = np.append(starts, content.size)
            if self._holds_for_a_sample(content, offsets):
                return replace(index_of_frames(offsets, content), companion=companion)
        index = super().index(content)
        if problem := _disagreement(starts, index.numbers[:-1]):
            outcome = f"it is passed over, and all {index.count:,} records of the file are read"
            return replace(index, note=f"{path} {problem}, so {outcome}.", companion=companion)
        return index

    def _holds_for_a_sample(self, content: Content, offsets: Numbers) -> bool:
        """Every other frame is checked against the index when it is read."""
        sizes = np.diff(offsets)
        has_sound_sizes = len(sizes) > 0 and 0 < sizes.min() <= sizes.max() <= content.limits.record_size
        if offsets[0] != 0 or not has_sound_sizes:
            return False
        spread = np.linspace(0, len(sizes) - 1, _SPREAD_CHECKS).astype(np.int64)
        checked = np.union1d(spread, np.argsort(sizes)[-_LARGEST_CHECKED:])
        data, starts = content.read_spans(offsets[checked], sizes[checked])
        try:
            frames = (data[start : start + size] for start, size in zip(starts, sizes[checked], strict=True))
            return all(len(kernels.scan_frames(self.framing, frame)) == 2 for frame in frames)
        except kernels.Fault:
            return False


def _beside(path: str) -> str | None:
    name = name_of(path)
    stems = dict.fromkeys([name, name.rpartition(".")[0] or name])
    names = (stem + suffix for suffix in (".idx", ".index", ".IDX") for stem in stems)
    found = (look(sibling(path, other), may_be_denied=True) for other in names if other != name)
    return next((each.path for each in found if each and not each.is_folder), None)


def _rows(data: bytes) -> Numbers | None:
    """Two numbers for each line, with 0 for a key that is text. None if it is no index."""
    text = data.decode(json.detect_encoding(data), "replace").translate(str.maketrans(',;"\r\x1a', "   \n "))
    for columns in ((-2, -1), (-1,)):
        try:
            with quietly():  # of an empty file
                rows = np.loadtxt(io.StringIO(text), np.int64, usecols=columns, ndmin=2)
        except (ValueError, IndexError):
            continue
        return np.pad(rows, ((0, 0), (2 - len(columns), 0)))
    return None


def _disagreement(listed: Numbers | None, found: Numbers) -> str:
    if listed is None:
        return "doesn't have a record's place on each line"
    if len(strays := np.setdiff1d(listed, found)):
        return f"is stale or another file's: no record starts at its byte {strays[0]:,}"
    count = len(np.unique(listed))
    return f"lists only {count:,} records" if count < len(found) else ""
