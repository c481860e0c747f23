"""`Dataset.stream`: the child's records, uncounted and without end. It only marks them as such."""

from dataclasses import dataclass, replace

from workers import formats
from workers.columns.buffers import Allocate
from workers.columns.random import Rows
from workers.formats.mds import INDEX_NAME
from workers.formats.tokens.container import TOKENS
from workers.io.folders import name_of
from workers.ops.base import Context, Op, Resolver, Transform
from workers.ops.decode import Decode
from workers.ops.fetch import Fetch
from workers.ops.files import Files
from workers.ops.filter import Filter
from workers.ops.map import Map
from workers.ops.stack import Stack
from workers.protocol.messages import Result


@dataclass(frozen=True, eq=False, kw_only=True)
class Stream(Transform):
    block_size: int | None = None

    @property
    def is_stream(self) -> bool:
        return True

    def described(self, resolver: Resolver) -> Op:
        return replace(self, schema=self.child.schema)

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        return context.read(self.child, rows, allocate)


def is_read_by_file(op: Op) -> bool:
    """Class folders, MDS and token files are counted instead, which takes no scan of their records."""
    if not isinstance(op, Files) or formats.is_of_folders(op.opening.container):
        return False
    return op.opening.container != TOKENS.name and name_of(op.paths[0]) != INDEX_NAME


def streamed(op: Op, block_size: int | None) -> Op:
    """With the mark as near the files as it can go, so that nothing above them is counted."""
    below = op
    while isinstance(below, Decode | Fetch | Filter | Map | Stack):
        below = below.child
    if op is below or not is_read_by_file(below):
        return Stream(children=(op,), block_size=block_size)
    return replace(op, children=(streamed(op.children[0], block_size),))


def unstreamed(op: Op) -> Op:
    """The same tree as counted data, for the commands that look at every record. It has no `flat_map`."""
    if isinstance(op, Stream):
        return op.child
    return replace(op, children=tuple(map(unstreamed, op.children))) if op.is_stream else op
