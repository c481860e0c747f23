"""The source of `Dataset.zip`: record i is record i of each of its members, side by side."""

import hashlib
import threading
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from loader.assembly import join
from loader.pool import Pending, Pool
from loader.source import GetPool, Send, Source
from workers.buffers import fresh
from workers.columns import Column, Numbers, gather
from workers.errors import ConfigError, DataError
from workers.messages import Piece, Schema
from workers.shards import Layout
from workers.skipping import blank_row


class Member(NamedTuple):
    """With a name, its only field takes that name, and several are put under it."""

    source: Source
    name: str | None

    def outer_name(self, field: str) -> str:
        if self.name is None:
            return field
        return self.name if len(self.source.schema().fields) == 1 else f"{self.name}.{field}"


class ZipSource:
    def __init__(self, members: list[Member]) -> None:
        self._members = members
        self.sources = [member.source for member in members]
        self._schema: Schema | None = None

    def __str__(self) -> str:
        return " zipped with ".join(map(str, self.sources))

    def count(self, get_pool: GetPool = None) -> int:
        first, *others = self.sources
        for other in others:
            if other.count(get_pool) != first.count(get_pool):
                raise DataError(
                    f"Datasets are zipped by position, but {first} has {first.count():,} records and {other} "
                    f"has {other.count():,}. Check that they belong together."
                )
        return first.count(get_pool)

    def schema(self, get_pool: GetPool = None) -> Schema:
        if self._schema is None:
            self.count(get_pool)
            schemas = [source.schema(get_pool) for source in self.sources]
            specs = {}
            for member in self._members:
                for spec in member.source.schema().fields:
                    if (name := member.outer_name(spec.name)) in specs:
                        raise ConfigError(
                            f"Two of the zipped datasets have a field {name!r}. Name them, as in "
                            "Dataset.zip(image=images, label=labels), or rename it with fields=."
                        )
                    specs[name] = replace(spec, name=name)
            row_bytes = sum(schema.row_bytes for schema in schemas)
            self._schema = Schema("zip", tuple(specs.values()), False, row_bytes, "")
        return self._schema

    def fingerprint(self) -> str:
        joined = " ".join(["zip", *sorted(source.fingerprint() for source in self.sources)])
        return hashlib.blake2b(joined.encode(), digest_size=16).hexdigest()

    def layout(self) -> Layout:
        """The largest member's shards, since a window should spare fetching those again above all."""
        sources = sorted(self.sources, key=lambda source: source.fingerprint())
        largest = max((source.layout() for source in sources), key=lambda layout: layout.nbytes)
        is_held = any(source.layout().is_held for source in sources)
        return largest if largest.is_held == is_held else Layout(largest.bounds, largest.sizes, is_held)

    def may_be_held(self) -> bool:
        return any(source.may_be_held() for source in self.sources)

    def open_on(self, pool: Pool) -> None:
        for source in self.sources:
            source.open_on(pool)

    def submit(self, records: Numbers, send: Send) -> Pending:
        return _PendingZip(self._members, [source.submit(records, send) for source in self.sources])

    def record(self, number: int) -> dict[str, Column | None]:
        return {
            member.outer_name(name): column
            for member in self._members
            for name, column in member.source.record(number).items()
        }

    def records(self, numbers: Numbers) -> Piece:
        return _side_by_side(self._members, [source.records(numbers) for source in self.sources])


class _PendingZip:
    def __init__(self, members: list[Member], pendings: list[Pending]) -> None:
        self._members = members
        self._pendings = pendings

    def result(self, stop: threading.Event) -> list[Piece]:
        results = [pending.result(stop) for pending in self._pendings]
        piece = _side_by_side(
            self._members, [each[0] if len(each) == 1 else join(each, fresh) for each in results]
        )
        seconds = sum(each.seconds for pieces in results for each in pieces)
        return [replace(piece, seconds=seconds, transport=results[0][0].transport)]

    def cancel(self) -> None:
        for pending in self._pendings:
            pending.cancel()


def _side_by_side(members: list[Member], pieces: list[Piece]) -> Piece:
    """Up to the first bad record of any. A row that one skipped is blank in all."""
    shortest = min(pieces, key=lambda piece: piece.rows)
    skipped = {row: error for piece in pieces for row, error in piece.skipped.items() if row < shortest.rows}
    columns = {}
    for member, piece in zip(members, pieces, strict=True):
        rows = np.arange(shortest.rows)
        rows[list(skipped)] = piece.rows
        for spec in member.source.schema().fields:
            column = piece.columns[spec.name]
            if skipped or piece.rows > shortest.rows:
                column = gather([column, blank_row(spec, column)], rows, fresh)
            columns[member.outer_name(spec.name)] = column
    return Piece(columns, shortest.rows, shortest.error, skipped=skipped)
