"""`Writer`: records into TFRecord, RecordIO or SINGA files."""

import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from loader.datasets.listing import expand
from loader.datasets.manifests import checked_path, write_manifest
from loader.executors.inline import InlineExecutor
from loader.writing.encoders import new_encoder
from loader.writing.frames import FRAMINGS
from loader.writing.shards import Shards
from loader.writing.staging import Staging
from loader.writing.tensor_proto import TensorProto
from workers.common.arguments import byte_size, explains_misspelling, is_integer, whole_number
from workers.common.errors import ConfigError, DataError, StateError, suggest
from workers.common.limits import Limits
from workers.common.terminal import warn
from workers.formats import parse_format
from workers.ops import Files
from workers.protocol.catalog import Opening
from workers.schema.schema import Selection

_BY_SUFFIX = {".rec": "recordio", ".dat": "singa/record"}
_DATA_SHARD_PAYLOADS = ("record", "early_record")


class Writer:
    """Writes records to one file, or to a folder of shards. Use it in a `with` block.

    format: "container" or "container/payload", as for `Dataset`. By default "recordio" if the path ends
        in .rec, "singa/record" if in .dat, and otherwise "tfrecord".
    shard_records, shard_size: the most records, and the most bytes (or "256MiB"), in a shard. With either,
        `path` is a new folder. A record larger than `shard_size` has a shard to itself.
    overwrite: replace the file, or a folder that holds only shards.
    manifest: the path of a manifest to write for the files, once they are there.

    Nothing appears at `path` until `close`, and then all of it does. An exception in the block, or the
    end of the process, leaves what was there before. `count` is the records so far, and `paths` the
    data files once they are there.
    """

    @explains_misspelling
    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        format: str | None = None,
        shard_records: int | None = None,
        shard_size: int | str | None = None,
        overwrite: bool = False,
        manifest: str | os.PathLike[str] | None = None,
    ) -> None:
        self._manifest = None if manifest is None else checked_path(manifest)
        usual = _BY_SUFFIX.get(Path(str(path)).suffix.lower(), "tfrecord")
        self._container, self._payload = _format_of(format or usual)
        records = None if shard_records is None else whole_number("shard_records", shard_records, least=1)
        size = None if shard_size is None else byte_size("shard_size", shard_size)
        self.count = 0
        self.paths: list[str] = []
        self._encoder = new_encoder(self._payload)
        self._framing = FRAMINGS[self._container]
        is_data_shard = self._container == "singa" and self._payload in _DATA_SHARD_PAYLOADS
        suffix = "/shard.dat" if is_data_shard else self._framing.suffix
        self._staging = Staging(path, overwrite)
        self._if_forgotten = weakref.finalize(self, _discard_unclosed, self._staging, os.getpid())
        try:
            with self._staging.explaining():
                self._shards = Shards(self._staging, suffix, self._container == "recordio", records, size)
        except BaseException:
            self._discard()
            raise

    @property
    def format(self) -> str:
        """As "container/payload"."""
        return f"{self._container}/{self._payload}"

    def write(self, record: Any, *, key: int | str | bytes | None = None) -> None:
        """Add a dict of the payload's fields; or, to be stored as it is, bytes, a message or a TensorProto.

        `key` is a whole number for RecordIO's index, and text or bytes for SINGA; by default the record's
        number. A record that is refused raises a DataError, and the writer can go on.
        """
        self._check_open()
        try:
            if isinstance(record, Mapping) and self._container.startswith("singa") and "key" in record:
                key = record["key"] if key is None else key
                record = {name: record[name] for name in record if name != "key"}
            frame = self._framing.frame(self._encode(record), self._stored_key(key))
        except DataError as error:
            error.path, error.record = str(self._staging.target), self.count
            raise
        try:
            with self._staging.explaining():
                self._shards.add(frame, int(key) if is_integer(key) else self.count)
        except BaseException:  # part of the record may have been written
            self._discard()
            raise
        self.count += 1

    def write_all(self, records: Iterable[Any]) -> None:
        """Each of the records, such as a `Dataset`'s."""
        for record in records:
            self.write(record)

    def close(self) -> None:
        """Put the files in place. Closing again does nothing."""
        if self.paths:
            return
        self._check_open()
        self._if_forgotten.detach()
        with self._staging:
            self.paths = self._shards.publish()
        if self._manifest:
            opening = Opening(self._container, Limits.from_environment())
            files = Files(paths=expand(self.paths), opening=opening, selection=Selection(None, None))
            write_manifest(files, self._manifest, InlineExecutor())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        if exception_type:
            self._discard()
        else:
            self.close()

    def _encode(self, record: Any) -> bytes:
        if isinstance(record, Mapping) and all(isinstance(name, str) for name in record):
            given = {name: value for name, value in record.items() if value is not None}
            return self._encoder(given, self.count)
        if isinstance(record, bytes | bytearray | memoryview):
            return bytes(record)
        if isinstance(record, TensorProto):
            return record.to_bytes()
        if hasattr(record, "SerializeToString"):
            return bytes(record.SerializeToString(deterministic=True))
        raise DataError(f"is {record!r:.60}. Give a dict from names to values, bytes, or a protobuf message.")

    def _stored_key(self, key: object) -> bytes:
        if self._container.startswith("singa"):
            key = self.count if key is None else key
            key = f"{key:08}" if is_integer(key) else key
            if not isinstance(key, str | bytes):
                raise DataError(f"has the key {key!r:.60}. Give text, bytes or a whole number.")
            return key.encode() if isinstance(key, str) else key
        if key is not None and not (self._container == "recordio" and is_integer(key)):
            raise DataError(
                f"has the key {key!r:.60}. TFRecord has no keys, and RecordIO's are whole numbers."
            )
        return b""

    def _check_open(self) -> None:
        if not self._if_forgotten.alive:
            outcome = "is closed" if self.paths else "has failed, and wrote nothing"
            raise StateError(f"This writer {outcome}. Make a new one.")

    def _discard(self) -> None:
        self._if_forgotten.detach()
        self._staging.discard()


def _format_of(name: str) -> tuple[str, str]:
    container, payload = parse_format(name)
    if container not in FRAMINGS:
        advice = "TensorProto.write makes a .pb file."
        raise ConfigError(
            f"format is {name!r}, which Writer doesn't write. {suggest(name, FRAMINGS)} {advice}"
        )
    return container, payload or FRAMINGS[container].payload


def _discard_unclosed(staging: Staging, pid: int) -> None:
    if os.getpid() == pid:
        staging.discard()
        warn(f"The Writer of {staging.target} was never closed, so it wrote nothing.", stacklevel=1)
