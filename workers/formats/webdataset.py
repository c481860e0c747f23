"""WebDataset: tar files, in which a sample is a run of members with the same key."""

from dataclasses import replace

import numpy as np

from workers.io.content import Content
from workers.native import kernels
from workers.protocol.catalog import Index
from workers.readers.framed import FramedContainer

_BLOCK = 512


def _recognises(content: Content) -> bool:
    head = content.head
    is_empty = len(head) >= 2 * _BLOCK and not any(head) and content.file.stamp.size <= 20 * _BLOCK
    return is_empty or kernels.is_tar_header(np.frombuffer(head, np.uint8))


class _Tar(FramedContainer):
    def index(self, content: Content) -> Index:
        index = super().index(content)
        # Compression has an end of its own, which has been checked.
        if content.compression or not any(content.file.tail[-_BLOCK:]):
            return index
        problem = "lacks the zeros that end a tar file, so it may be cut off between two members"
        return replace(index, note=f"{content.path} {problem}.")


WEBDATASET = _Tar("webdataset", kernels.Framing.TAR, _recognises, lambda payloads: ["members"])
