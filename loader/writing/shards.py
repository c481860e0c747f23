"""Lays framed records out in one file or a folder of shards, with RecordIO's indexes."""

import os
import re
from pathlib import Path

from loader.datasets.manifests import is_manifest
from loader.writing.staging import StagedFile, Staging
from workers.common.errors import ConfigError

_OURS = re.compile(r"part-[0-9]+-of-[0-9]+(\.\w+|/shard\.dat)")


class Shards:
    """With no limits, the target is the one file. `suffix` ends each shard's name, and may hold a slash."""

    def __init__(
        self, staging: Staging, suffix: str, has_index: bool, records: int | None, size: int | None
    ) -> None:
        self._staging = staging
        self._suffixes = [".idx", suffix] if has_index else [suffix]
        self._most_records = records or float("inf")
        self._most_bytes = size or float("inf")
        self._is_folder = bool(records or size)
        self._count = self._records = 0
        self._files: list[StagedFile] = []
        self._check_target()
        self._begin_shard()

    def add(self, frame: bytes, index_key: int) -> None:
        is_full = self._records >= self._most_records or self._files[-1].size + len(frame) > self._most_bytes
        if self._records and is_full:
            self._begin_shard()
        *indexes, data = self._files
        for index in indexes:
            index.write(b"%d\t%d\n" % (index_key, data.size))
        data.write(frame)
        self._records += 1

    def publish(self) -> list[str]:
        """The data files' paths."""
        target = self._staging.target
        if not self._is_folder:
            self._staging.publish_files()
            return [str(target)]
        stems = [f"part-{number:05}-of-{self._count:05}" for number in range(self._count)]
        for number, stem in enumerate(stems):
            for suffix in self._suffixes:
                self._staging.rename(f"{number}{suffix}", stem + suffix)
        self._check_target()
        self._staging.publish_folder()
        return [str(target / (stem + self._suffixes[-1])) for stem in stems]

    def _begin_shard(self) -> None:
        for file in self._files:
            file.close()
        if self._is_folder:
            self._files = [self._staging.open(f"{self._count}{suffix}") for suffix in self._suffixes]
        else:
            self._files = [self._staging.open(path.name) for path in self._paths()]
        self._count, self._records = self._count + 1, 0

    def _paths(self) -> list[Path]:
        target = self._staging.target
        return [target.with_suffix(suffix) for suffix in self._suffixes[:-1]] + [target]

    def _check_target(self) -> None:
        target = self._staging.target
        if not self._is_folder:
            if len(set(self._paths())) < len(self._paths()):
                raise ConfigError(f"{target} is the name of its own index. End it in .rec.")
            self._staging.refuse_existing(*self._paths())
        elif target.is_dir():
            self._check_folder(target)
        elif target.exists():
            raise ConfigError(f"{target} is a file, and shards fill a folder. Choose another path.")

    def _check_folder(self, target: Path) -> None:
        if target.is_mount() or target == Path.cwd():
            raise ConfigError(f"{target} can't be replaced in one step. Name a new folder within it.")
        for parent, _, names in os.walk(target):
            for name in names:
                relative = Path(parent, name).relative_to(target).as_posix()
                if not (_OURS.fullmatch(relative) or is_manifest(Path(parent, name))):
                    raise ConfigError(
                        f"{target} holds {relative!r}, which is not a shard. Name a new folder."
                    )
        if any(target.iterdir()) and not self._staging.may_overwrite:
            raise ConfigError(f"{target} is not empty. Name a new folder, or ask to overwrite its shards.")
