"""WebDataset: tar files, in which a sample is the members with the same key."""

from dataclasses import replace

import numpy as np

from workers.io.content import Content
from workers.native import kernels
from workers.protocol.catalog import Index
from workers.readers.framed import FramedContainer, ShardBytes, index_of_frames
from workers.readers.scanning import scan
from workers.readers.tar_layout import TarLayout
from workers.readers.tar_samples import Member, samples_of

_BLOCK = 512


def _recognises(content: Content) -> bool:
    head = content.head
    is_empty = len(head) >= 2 * _BLOCK and not any(head) and content.file.stamp.size <= 20 * _BLOCK
    return is_empty or kernels.is_tar_header(np.frombuffer(head, np.uint8))


class _Tar(FramedContainer):
    """If its samples aren't runs of plain files, its index is of a `TarLayout`, which the blob holds."""

    advice_on_missing = " If it has another extension here, name both, as in 'jpg;png'."

    def index(self, content: Content) -> Index:
        listing = kernels.TarListing()
        offsets = scan(content, listing.scan, self.name)
        members = [] if listing.is_plain() else list(map(Member._make, listing.members()))
        if (samples := samples_of(members, content.path)) is None:
            index = index_of_frames(offsets, content)
        else:
            layout, offsets = TarLayout.plan(samples, content)
            index = replace(index_of_frames(offsets, content), blob=layout.blob, is_random=False)
        # Compression has an end of its own, which has been checked.
        if content.compression or not any(content.file.tail[-_BLOCK:]):
            return index
        problem = "lacks the zeros that end a tar file, so it may be cut off between two members"
        return replace(index, note=f"{content.path} {problem}.")

    def load(self, content: Content, index: Index, records: range, wanted: None) -> ShardBytes:
        if not len(index.blob):
            return super().load(content, index, records, wanted)
        offsets = index.numbers[records.start : records.stop + 1]
        data = TarLayout.of(index.blob).read(content, int(offsets[0]), int(offsets[-1]))
        return ShardBytes(data, offsets - offsets[0])

    def locate(self, index: Index, record: int) -> tuple[int | None, int | None]:
        offset = int(index.numbers[record])
        return TarLayout.of(index.blob).offset_in_file(offset) if len(index.blob) else offset, None


WEBDATASET = _Tar("webdataset", kernels.Framing.TAR, _recognises, lambda payloads: ["members"])
