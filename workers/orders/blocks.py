"""How a stream's lanes share its files and cut them into blocks. It never changes between releases.

In each pass the lanes take the permuted files in turn. Those that are left over, which are all of them if
there are fewer files than lanes, are each cut into equal parts for several lanes. A lane reads its parts in
groups. Each of a group's blocks has an equal slice of every part, and the files' sizes give their number.
"""

from typing import NamedTuple

import numpy as np

from workers.columns.column import Numbers, offsets_of
from workers.orders.layout import Layout
from workers.orders.shuffle import Order, permuted


class Part(NamedTuple):
    """Of the file with this number: `share` of so many equal `shares` of its records."""

    file: int
    share: int = 0
    shares: int = 1


class Group(NamedTuple):
    parts: tuple[Part, ...]
    blocks: int


def groups_of(
    sizes: Numbers, lane: int, lanes: int, key: str | None, at_once: int, block_bytes: int
) -> list[Group]:
    """For one pass. `key` permutes the files, unless it is None."""
    filled = np.flatnonzero(sizes)
    whole, left = len(filled) // lanes * lanes, len(filled) % lanes
    places = np.append(np.arange(lane, whole, lanes), [whole + lane % left] if left else []).astype(np.int64)
    parts = list(map(Part, filled[places if key is None else permuted(places, len(filled), key)].tolist()))
    if left:
        parts[-1] = Part(parts[-1].file, lane // left, len(range(lane % left, lanes, left)))
    groups = (tuple(parts[start : start + at_once]) for start in range(0, len(parts), at_once))
    return [
        Group(each, -(-sum(-(-int(sizes[part.file]) // part.shares) for part in each) // block_bytes))
        for each in groups
    ]


class Slice(NamedTuple):
    """`spans` hold the records, and those that will soon follow."""

    records: Numbers
    spans: Numbers


def slice_of(layout: Layout, part: Part, block: int, blocks: int, key: str | None) -> Slice:
    """`layout` is the file's. With a `key`, the part is shuffled in a window of about a shard."""
    first, end = (layout.count * share // part.shares for share in (part.share, part.share + 1))
    start, stop = ((end - first) * each // blocks for each in (block, block + 1))
    if start == stop:
        return Slice(np.arange(0), np.zeros((0, 2), np.int64))
    counts = np.diff(np.unique(layout.bounds.clip(first, end)))
    own, window = Layout(offsets_of(counts), counts, layout.is_cached), int(counts.max())
    order = Order(end - first, key is not None, f"{key} {part.file} {part.share}", window, own)
    spans = order.spans(0, start, min(stop + window // 2, end - first))
    return Slice(first + order.records(0, np.arange(start, stop)), first + spans)
