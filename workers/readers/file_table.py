"""A catalog's local files in a native table. Each is mapped, or else opened for each read."""

import os
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import numpy as np

from workers.columns.buffers import Memory
from workers.columns.column import Numbers
from workers.common.errors import FileError
from workers.io.content import Content
from workers.io.mappings import mapping_failure
from workers.native import kernels
from workers.protocol.catalog import Index
from workers.readers.files import CatalogFiles
from workers.readers.mapped_files import MappedFiles

Value = TypeVar("Value")

# Given the table, and each row's file and its record's number in that file.
Read: TypeAlias = Callable[[kernels.FileTable, Numbers, Numbers], Value]


class FileTable:
    """`mapped` gives what an index's offsets point into. With none, that is the file's own bytes.

    `notice` is shown each file's index before the file is first read.
    """

    def __init__(
        self,
        files: CatalogFiles,
        framing: kernels.Framing = kernels.Framing.TFRECORD,
        mapped: Callable[[Content, Index], Memory] | None = None,
        notice: Callable[[int, Index], None] = lambda number, index: None,
    ) -> None:
        self._files = files
        table = self._table = kernels.FileTable(framing, len(files.catalog.files))

        def attach(number: int, content: Content, index: Index) -> None:
            notice(number, index)
            table.attach(number, mapped(content, index) if mapped else content.whole(), index.numbers)

        def attach_path(number: int, content: Content, index: Index) -> None:
            notice(number, index)
            table.attach_path(number, os.fsencode(content.path), *content.file.stamp, np.array(index.numbers))

        self._mapped = MappedFiles(files, attach, table.detach, None if mapped else attach_path)
        self.read_ahead = self._mapped.read_ahead

    def read(self, records: Numbers, read: Read[Value]) -> Value:
        files = self._files.files_of(records)
        within, reopened = records - self._files.starts[files], set()
        while True:
            try:
                with self._mapped.attached(files):
                    return read(self._table, files, within)
            except kernels.Fault as error:
                kind, row = error.args[:2]
                if kind is not kernels.FaultKind.UNREADABLE:
                    raise
                if (number := int(files[row])) in reopened:
                    raise FileError(row, mapping_failure(self._files.path_of(records[row]), False)) from None
                reopened.add(number)
                self._mapped.forget(number)  # it may only have been touched
