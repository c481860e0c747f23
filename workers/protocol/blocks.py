"""A block of a stream: what a trainer asks for, and the records that it gets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Column, Numbers, even_column, gather
from workers.common.errors import DataError
from workers.protocol.catalog import FileSummary

# The column that has, for each record: a number that keys its random draws, its file, and its record there.
# For a counted source the file is -1, and the record is the source's own.
ORIGINS = "\0origins"


class Dropped(NamedTuple):
    """A record or file that a block lacks. It `is_allowed` if the dataset itself says to skip it."""

    error: DataError
    file: int
    record: int
    is_allowed: bool = False


@dataclass(frozen=True)
class Block:
    """Block `number` of the `blocks` in a lane's group of `parts`, each of which is as in orders/blocks.py.

    key: shuffles it, unless it is None.
    paths: by the files' numbers.
    listed: the parts' files, if a manifest has them.
    following: the first block of the lane's next group, if that is to be fetched now.
    records, epochs, spans: for a counted source, in place of parts.
    reads_only: it is to come back as it is stored, so that any worker can go on with it.
    """

    lane: int = 0
    key: str | None = None
    parts: tuple[tuple[int, int, int], ...] = ()
    number: int = 0
    blocks: int = 1
    paths: dict[int, str] = field(default_factory=dict)
    listed: tuple[FileSummary, ...] = ()
    following: "Block | None" = None
    records: Numbers = field(default_factory=lambda: np.arange(0))
    epochs: Numbers = field(default_factory=lambda: np.arange(0))
    spans: Numbers = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    reads_only: bool = False


def origins_column(keys: Numbers, files: Numbers, records: Numbers) -> Column:
    return even_column(np.stack([keys, files, records], axis=1).reshape(-1), 3)


def origins_in(columns: dict[str, Column]) -> Numbers:
    return columns[ORIGINS].values.reshape(-1, 3)


def rows_taken(tables: Sequence[dict[str, Column]], rows: Numbers, allocate: Allocate) -> dict[str, Column]:
    """The rows are numbered through the tables, one after another."""
    return {name: gather([table[name] for table in tables], rows, allocate) for name in tables[0]}
