"""Finds where the frames of a file start, whether it can be mapped or only streamed."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from workers.columns.buffers import Memory
from workers.columns.column import Numbers
from workers.common.errors import DataError, RowError
from workers.io.content import Content
from workers.native import kernels

Kind = kernels.FaultKind

# Does as `scan_frames`, given bytes from the start of a frame, and their offset in the content.
Scanner: TypeAlias = Callable[[Memory, int], Numbers]

_DAMAGE = {
    Kind.LENGTH_CRC: "the record's length fails its CRC check",
    Kind.DATA_CRC: "the record's data fails its CRC check",
    Kind.MAGIC: "the magic number that opens a record is not there",
    Kind.PART_ORDER: "the parts of a split record are out of order",
    Kind.MALFORMED_MESSAGE: "the sequence is cut off or damaged here, or holds other things than tensors",
    Kind.EMPTY_VALUE: "the record's value is empty, which SINGA never writes",
    Kind.TAR_HEADER: "a tar header here or just after is damaged",
}


def scan_error(error: kernels.Fault, content: Content, container: str, left: int) -> DataError:
    """`left` is how many bytes there are from the error's offset on."""
    kind, record, offset, needed = error.args
    if kind is Kind.CUT_OFF:
        problem = (
            f"the record needs at least {needed:,} bytes, but only {left:,} are left, so "
            "the file is cut off or the record's length is damaged"
        )
    else:
        problem = _DAMAGE[kind]
    if record == 0:
        remedy = f"Check that it is a {container} file, and copy or write it again."
    else:
        remedy = (
            f"Copy or write the file again; or, to keep only the {record:,} whole records before this one, "
            f"truncate a {'decompressed ' * bool(content.compression)}copy to {offset} bytes."
        )
    return DataError(f"{problem}. {remedy}", path=content.path, record=record, offset=offset)


def too_large(content: Content, size: int, record: int, offset: int | None) -> DataError:
    problem = f"the record takes {size:,} bytes or more, {content.limits.exceeded('record_size')}"
    return DataError(problem, path=content.path, record=record, offset=offset)


def check_record_sizes(content: Content, sizes: Numbers, offsets: Numbers | None = None) -> int:
    """Gives the largest."""
    largest = int(sizes.max(initial=0))
    if largest > content.limits.record_size:
        record = int((sizes > content.limits.record_size).argmax())
        offset = None if offsets is None else int(offsets[record])
        raise too_large(content, int(sizes[record]), record, offset)
    return largest


def row_error(error: kernels.Fault, container: str) -> RowError:
    kind, row, _, needed = error.args
    as_bytes = f"If the records hold something else, format='{container}/raw' gives their bytes."
    if kind is Kind.MALFORMED_MESSAGE:
        problem = f"the record is not a well-formed protobuf message. Write it again. {as_bytes}"
    elif kind is Kind.SHORT_HEADER:
        problem = f"the record is shorter than its image header, which needs {needed:,} bytes. {as_bytes}"
    elif kind is Kind.INDEX_MISMATCH:
        problem = (
            "the record's length isn't what the index has. If the file has an .idx file, that is wrong: "
            "remove it. Otherwise copy or write the file again."
        )
    else:
        problem = f"{_DAMAGE[kind]}, so the file is damaged. Copy or write it again."
    return RowError(row, problem)


def scan(content: Content, framing: kernels.Framing | Scanner, container: str) -> Numbers:
    """Where each record starts, then where the last ends."""
    if content.is_mappable:
        return scan_whole(content, framing, container)
    found: list[Numbers] = []
    pending, passed, records, enough = bytearray(), 0, 0, 0

    def scanned(is_last: bool) -> tuple[Numbers, int]:
        """The offsets within what is pending, and the bytes that a frame cut off after them needs."""
        data = np.frombuffer(pending, np.uint8)
        try:
            return _frames(framing, data, passed), 0
        except kernels.Fault as error:
            kind, row, offset, needed = error.args
            if is_last or kind is not Kind.CUT_OFF:
                error.args = (kind, records + row, passed + offset, needed)
                raise scan_error(error, content, container, len(data) - offset) from None
            if needed > content.limits.record_size:
                raise too_large(content, needed, records + row, passed + offset) from None
            return _frames(framing, data[:offset], passed), offset + needed

    for piece in content.pieces():
        pending += piece.data
        if len(pending) < enough:
            continue
        offsets, needed = scanned(is_last=False)
        # Unless another frame has begun, the last may go on: a tar sample ends only where the next starts.
        whole = offsets if needed else offsets[:-1]
        taken = int(whole[-1]) if len(whole) else 0
        if len(pending) - taken > content.limits.record_size:
            raise too_large(content, len(pending) - taken, records + max(len(whole) - 1, 0), passed + taken)
        found.append(whole[:-1] + passed)
        del pending[:taken]
        passed, records = passed + taken, records + len(found[-1])
        enough = max(needed - taken, len(pending) * 9 // 8)
    return np.concatenate([*found, scanned(is_last=True)[0] + passed])


def scan_whole(content: Content, framing: kernels.Framing | Scanner, container: str) -> Numbers:
    data: Memory = content.whole()
    try:
        return _frames(framing, data, 0)
    except kernels.Fault as error:
        raise scan_error(error, content, container, len(data) - error.args[2]) from None


def _frames(framing: kernels.Framing | Scanner, data: Memory, offset: int) -> Numbers:
    return framing(data, offset) if callable(framing) else kernels.scan_frames(framing, data)
