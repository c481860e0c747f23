"""Finds where the frames of a file start, whether it can be mapped or only streamed."""

import numpy as np

from workers.buffers import Memory
from workers.columns import Numbers
from workers.content import Content
from workers.formats.faults import scan_error, too_large
from workers.native import kernels


def scan(content: Content, framing: kernels.Framing, container: str) -> Numbers:
    """Where each record starts, then where the last ends."""
    if content.is_mappable:
        return scan_whole(content, framing, container)
    found: list[Numbers] = []
    pending, passed, records, enough = bytearray(), 0, 0, 0

    def scanned(is_last: bool) -> tuple[Numbers, int]:
        """The offsets within what is pending, and the bytes that a frame cut off after them needs."""
        data = np.frombuffer(pending, np.uint8)
        try:
            return kernels.scan_frames(framing, data), 0
        except kernels.Fault as fault:
            kind, row, offset, needed = fault.args
            if is_last or kind is not kernels.FaultKind.CUT_OFF:
                fault.args = (kind, records + row, passed + offset, needed)
                raise scan_error(fault, content, container, len(data) - offset) from None
            if needed > content.limits.record_size:
                raise too_large(content, needed, records + row, passed + offset) from None
            return kernels.scan_frames(framing, data[:offset]), offset + needed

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


def scan_whole(content: Content, framing: kernels.Framing, container: str) -> Numbers:
    data: Memory = content.whole()
    try:
        return kernels.scan_frames(framing, data)
    except kernels.Fault as fault:
        raise scan_error(fault, content, container, len(data) - fault.args[2]) from None
