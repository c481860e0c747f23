"""A stream's sources once they are resolved, and the sizes that they are read in."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loader.state.history import SourceState
from loader.state.sources import counted_state
from workers import ops
from workers.columns.column import Numbers
from workers.functions.outline import outline_of
from workers.io import folders
from workers.ops.base import Op, digest_of
from workers.ops.blocks import Blocks, CountedBlocks, FileBlocks
from workers.ops.function_op import FunctionOp
from workers.ops.lineage import field_terms
from workers.orders.schedule import Phase
from workers.protocol.catalog import FileSummary
from workers.schema.schema import Schema

# Orders depend on these, so they never change.
_BLOCK_BYTES, _LEAST_RECORDS, _MOST_RECORDS, _MOST_BLOCK_BYTES = 4 << 20, 32, 16_384, 64 << 20
_FILES_AT_ONCE, _MOST_FILES_AT_ONCE, _OPEN_BYTES = 4, 32, 128 << 20


@dataclass(frozen=True, eq=False)
class Source:
    """One of a stream's sources, resolved. It is from the mix's child with this `number`, if from any.

    stored: the counted tree; or the `Files` that are read by file, with the catalog of their sample.
    file_sizes, listed: of those files. The second is empty unless they are from a manifest.
    steps, finish: the ops that come before `pack`, each above a `Given`, and those that come after it.
    """

    name: str
    number: int | None
    stored: Op
    paths: Sequence[str]
    file_sizes: Numbers | None
    block_size: int | None
    schema: Schema
    ops_text: str = ""
    steps: tuple[Op, ...] = ()
    pack: ops.Pack | None = None
    finish: Op | None = None
    listed: Sequence[FileSummary] = ()

    @property
    def has_blocks(self) -> bool:
        """Or else each row is a record of a counted tree, whose number can be worked out."""
        return self.file_sizes is not None or bool(self.steps)

    @functools.cached_property
    def tree(self) -> Callable[[int], Blocks]:
        """That reads its blocks, given the number of lanes. It is sent to the workers once."""
        return functools.cache(functools.partial(self.blocks, self.steps))

    def blocks(self, steps: tuple[Op, ...], lanes: int) -> Blocks:
        stored, largest = self.stored, int(self.stored.layout.sizes.max())
        if isinstance(stored, ops.Files) and self.file_sizes is not None:
            size = _FILES_AT_ONCE * max(largest, int(self.file_sizes.max()))
            return FileBlocks(children=steps, lanes=lanes, steps=len(steps), lane_bytes=size, sampled=stored)
        size = _FILES_AT_ONCE * largest
        return CountedBlocks(children=(stored, *steps), lanes=lanes, steps=len(steps), lane_bytes=size)

    def state(self, window: int | None, lanes: int) -> SourceState:
        return (
            self._counted_state(window, lanes)
            if self.file_sizes is None
            else self._files_state(self.file_sizes)
        )

    @property
    def _block_records(self) -> float:
        """By the largest form that a record takes."""
        size = 1 + max(each.schema.row_bytes for each in (self.stored, *self.steps))
        return min(max(_BLOCK_BYTES / size, min(_LEAST_RECORDS, _MOST_BLOCK_BYTES / size)), _MOST_RECORDS)

    def _counted_state(self, window: int | None, lanes: int) -> SourceState:
        """Its sizes are its window and, if it has blocks, the records in each."""
        state, layout = counted_state(self.stored, window, lanes), self.stored.layout
        records = _rounded(self._block_records)
        if self.block_size:
            records = max(self.block_size * layout.count // max(layout.nbytes, 1), 1)
        text = " and ".join(filter(None, (state.ops, self.ops_text)))
        return SourceState(state.data, text, state.sizes + (records,) * self.has_blocks)

    def _files_state(self, sizes: Numbers) -> SourceState:
        """Its sizes are the stored bytes in a block, and the files in a group."""
        assert isinstance(self.stored, ops.Files)
        record_bytes = sum(file.size for file in self.stored.catalog.files) / self.stored.count
        block_bytes = self.block_size or _rounded(self._block_records * record_bytes)
        wanted = min(max(block_bytes // int(sizes.mean() + 1), _FILES_AT_ONCE), _MOST_FILES_AT_ONCE)
        at_once = max(min(wanted, _OPEN_BYTES // int(self.stored.layout.sizes.max() + 1)), 1)
        return SourceState(self._fingerprint, self.ops_text, (block_bytes, at_once))

    @functools.cached_property
    def _fingerprint(self) -> str:
        """By the files' names and sizes, since they may move and nothing else is known of them."""
        assert self.file_sizes is not None
        return digest_of(ascii((list(map(folders.name_of, self.paths)), self.file_sizes.tolist())))

    @functools.cached_property
    def lineage(self) -> str:
        """As much as can be told of how it makes its records, for the keys of cached marks."""
        functions = [
            op for each in (self.stored, *self.steps) for op in each.walk() if isinstance(op, FunctionOp)
        ]
        outlines = [(outline_of(op.code.snapshot().function), op.version) for op in functions]
        fields = [list(map(field_terms, each.schema.fields)) for each in (self.stored, *self.steps)]
        return digest_of(ascii((list(map(str, self.paths)), outlines, fields)))


class Sources(NamedTuple):
    """`rows` stands for the whole stream where a tree is needed, and has its schema."""

    sources: list[Source]
    phases: list[Phase]
    rows: Op


def _rounded(size: float) -> int:
    """To a power of two, so that a small change to an estimate changes no order."""
    return 1 << max(int(size).bit_length() - 1, 0)
