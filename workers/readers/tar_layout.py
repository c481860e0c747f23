"""Lays a tar file's samples out as runs of plain files, which the decoder reads. Only the plan is stored.

The plan has a row for each piece of that layout: its place there, then the start and size of the bytes to
copy from the file, then -1. For a header that has to be made, the start and size are those of its name among
the plan's names, and the last number is the member's size. Zeros lie between the pieces.
"""

import os
import tarfile
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from workers.columns.buffers import Memory
from workers.columns.column import Numbers
from workers.common.errors import DataError
from workers.io.content import Content
from workers.readers.scanning import too_large
from workers.readers.tar_samples import Kind, Member, Sample

_COPIED = -1
_ZEROS = np.zeros(1 << 20, np.uint8)


class TarLayout(NamedTuple):
    pieces: Numbers
    names: Memory

    @classmethod
    def plan(cls, samples: list[Sample], content: Content) -> tuple[Self, Numbers]:
        """With where each sample starts in the layout, and where the last ends."""
        pieces, names, offsets, place = [], bytearray(), [0], 0
        for record, sample in enumerate(samples):
            for member, holder, _ in sample:
                if member.kind is Kind.FILE:
                    pieces.append((place, member.start, member.stop - member.start, _COPIED))
                    place += member.stop - member.start
                    continue
                size = holder.sparse_size if holder.kind is Kind.SPARSE else holder.data_size
                pieces.append((place, len(names), len(member.name), size))
                names += member.name
                place += len(_header(member.name, size))
                pieces += [(place + at, start, n, _COPIED) for at, start, n in _regions(holder, content.path)]
                place += size + -size % tarfile.BLOCKSIZE
            if place - offsets[-1] > content.limits.record_size:
                raise too_large(content, place - offsets[-1], record, sample[0].member.start)
            offsets.append(place)
        content.check_decompressed(place if content.compression else 0)
        layout = cls(np.array(pieces, np.int64).reshape(-1, 4), np.frombuffer(names, np.uint8))
        return layout, np.array(offsets, np.int64)

    @classmethod
    def of(cls, blob: Memory) -> Self:
        stop = 8 + 32 * int(blob[:8].view(np.int64)[0])
        return cls(blob[8:stop].view(np.int64).reshape(-1, 4), blob[stop:])

    @property
    def blob(self) -> Memory:
        return np.concatenate([np.append(len(self.pieces), self.pieces).view(np.uint8), self.names])

    def offset_in_file(self, place: int) -> int | None:
        """Of the piece at a place, unless it is made."""
        _, start, _, stated = self.pieces[np.searchsorted(self.pieces[:, 0], place)].tolist()
        return start if stated == _COPIED else None

    def read(self, content: Content, start: int, stop: int) -> Memory:
        """The layout's bytes, from the start of a sample to the end of one."""
        pieces = self.pieces[slice(*np.searchsorted(self.pieces[:, 0], [start, stop]))].copy()
        is_copied = pieces[:, 3] == _COPIED
        starts, sizes = pieces[is_copied, 1], pieces[is_copied, 2]
        if content.compression and len(pieces) == len(self.pieces):
            data = content.whole()  # which checks it to its end
        elif content.compression:
            data = content.read(0, int((starts + sizes).max(initial=0)))
        else:
            data, pieces[is_copied, 1] = content.read_spans(starts, sizes)

        def parts() -> Iterator[Memory]:
            done = start
            for place, first, size, stated in pieces.tolist():
                yield from _zeros(place - done)
                part = (data if stated == _COPIED else self.names)[first : first + size]
                if stated != _COPIED:
                    part = np.frombuffer(_header(part.tobytes(), stated), np.uint8)
                yield part
                done = place + len(part)
            yield from _zeros(stop - done)

        return content.joined(parts())


def _header(name: bytes, size: int) -> bytes:
    info = tarfile.TarInfo(name.decode("latin-1"))  # which keeps every byte
    info.size = size
    return info.tobuf(tarfile.GNU_FORMAT, "latin-1")


def _regions(member: Member, path: str) -> Iterator[tuple[int, int, int]]:
    """For each stored part of its contents: where it belongs, where it is in the file, and its size."""
    is_sparse = member.kind is Kind.SPARSE
    regions = member.regions if is_sparse else [0, member.data_size]
    places, sizes = regions[::2], regions[1::2]
    ends = [0, *map(sum, zip(places, sizes, strict=False))]
    is_in_order = all(end <= place for end, place in zip(ends, [*places, member.sparse_size], strict=False))
    if is_sparse and (len(regions) % 2 or not is_in_order or sum(sizes) != member.data_size):
        problem = f"the map of the sparse member {os.fsdecode(member.name)!r} is damaged"
        raise DataError(f"{problem}. Copy or write the file again.", path=path, offset=member.start)
    start = member.data_start
    for place, size in zip(places, sizes, strict=True):
        if size:
            yield place, start, size
        start += size


def _zeros(count: int) -> Iterator[Memory]:
    return (_ZEROS[:left] for left in range(count, 0, -len(_ZEROS)))
