"""Reads single rows of Arrow files that are mapped, so that no shard has to be loaded."""

from typing import Any

import numpy as np

from workers.columns.buffers import Allocate
from workers.columns.column import Numbers, located, offsets_of
from workers.common.errors import DamagedShardError, DataError, FileError, RowError
from workers.decoders.arrow_leaves import Leaves
from workers.io.content import Content
from workers.protocol.catalog import Index
from workers.readers.arrow_tables import reporting_damage, rows_of
from workers.readers.blocks import Loaded, Rows, Wanted
from workers.readers.files import CatalogFiles
from workers.readers.mapped_files import MappedFiles
from workers.readers.tables import TableContainer, TableReader, check_no_other_columns
from workers.schema.conform import Stored
from workers.schema.schema import Schema


class _MappedFile:
    """Its batches are views of the mapping. Only the rows that are taken are validated."""

    def __init__(self, content: Content, index: Index) -> None:
        import pyarrow as pa

        self.content, source = content, pa.py_buffer(content.whole())
        with reporting_damage(content, "Arrow"):
            if content.head.startswith(b"ARROW1"):
                reader = pa.ipc.open_file(source)
                self._batches = list(map(reader.get_batch, range(reader.num_record_batches)))
            else:
                self._batches = list(reader := pa.ipc.open_stream(source))
            self.schema, self._firsts = reader.schema, offsets_of([batch.num_rows for batch in self._batches])
            if self._firsts[-1] != index.count:
                raise ValueError("its batches aren't as they were indexed")
            for batch in self._batches:  # joining dictionaries trusts their indices
                batch.validate(full="dictionary<" in str(self.schema))

    def slices(self, rows: Numbers, columns: list[int]) -> list[Any]:
        """A slice for each run of adjacent rows."""
        numbers = located(self._firsts, rows)
        starts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (np.diff(numbers, prepend=-1) != 0))
        firsts, counts = (rows - self._firsts[numbers])[starts], np.diff(starts, append=len(rows))
        runs = zip(numbers[starts].tolist(), firsts.tolist(), counts.tolist(), strict=True)
        if len(columns) == len(self.schema):
            return [self._batches[number].slice(first, count) for number, first, count in runs]
        return [self._batches[number].select(columns).slice(first, count) for number, first, count in runs]


class ArrowRowReader(TableReader):
    def __init__(self, container: TableContainer, files: CatalogFiles) -> None:
        super().__init__(container, files)
        opened = self._opened = dict[int, _MappedFile]()
        self._mapped = MappedFiles(
            files, lambda number, *file: opened.update({number: _MappedFile(*file)}), opened.pop
        )

    def stored(self, schema: Schema, records: Numbers, allocate: Allocate) -> dict[str, Stored]:
        reading, files = self._reading(schema), self._files.files_of(records)
        with self._mapped.attached(files):
            groups = self._by_schema(files)
            loaded: Loaded = []
            places, done = np.empty(len(records), np.int64), 0
            for numbers in groups:
                rows = np.flatnonzero(np.isin(files, numbers))
                rows = rows[np.argsort(records[rows], kind="stable")]
                loaded.append((done, self._rows(records, rows, reading.wanted)))
                if schema.takes_all:
                    check_no_other_columns(loaded[-1][1], reading.targets, int(rows.min()))
                places[rows], done = done + np.arange(len(rows)), done + len(rows)
        return reading.taken(loaded, places, allocate)

    def _by_schema(self, files: Numbers) -> list[list[int]]:
        groups: list[list[int]] = []
        for number in np.unique(files).tolist():
            schema = self._opened[number].schema
            if (
                group := next((each for each in groups if self._opened[each[0]].schema == schema), None)
            ) is None:
                groups.append(group := [])
            group.append(number)
        return groups

    def _rows(self, records: Numbers, rows: Numbers, wanted: Wanted) -> Rows:
        """Of files with one schema. A damaged row is found by halves."""
        try:
            return self._joined(records[rows], wanted)
        except DamagedShardError as error:
            if len(rows) == 1:
                raise RowError(rows[0], error.args[0]) from None
        except DataError as error:
            raise FileError(rows.min(), error) from None
        for half in np.array_split(rows, 2):
            self._rows(records, half, wanted)
        raise RowError(rows.min(), "can't be joined with the other rows of its step. Lower batch_size.")

    def _joined(self, records: Numbers, wanted: Wanted) -> Rows:
        import pyarrow as pa

        files = self._files.files_of(records)
        first = self._opened[int(files[0])]
        content, starts = first.content, np.flatnonzero(np.diff(files, prepend=-1))
        leaves = Leaves(first.schema, dict(wanted.names), wanted.with_defaults, content.limits, content.path)
        with reporting_damage(content, "Arrow"):
            slices = [
                each
                for number, own in zip(files[starts].tolist(), np.split(records, starts[1:]), strict=True)
                for each in self._opened[number].slices(
                    own - self._files.starts[number], leaves.columns or [0]
                )
            ]
            # Joining checks the offsets that it follows, and the rest are checked once they are few.
            batches = (
                pa.Table.from_batches(slices).combine_chunks().to_batches() if len(slices) > 1 else slices
            )
            for batch in batches:
                batch.validate(full=True)
            return rows_of(batches, batches[0].schema, 0, leaves, content)
