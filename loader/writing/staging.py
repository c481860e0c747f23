"""Files that appear whole or not at all.

They are written in a hidden folder beside their target, and renamed when complete. What a killed
writer leaves there is cleared by the next one to the same target.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from workers.common.errors import ConfigError, DataError

# Stands in for a file's first bytes until all are written, so that no reader takes a part for the whole.
_UNFINISHED = b"\0PARTIAL"


class StagedFile:
    """Its `Staging` closes it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self._head = b""
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file: IO[bytes] = path.open("xb")

    def write(self, data: bytes) -> None:
        if self.size < len(_UNFINISHED):
            head = data[: len(_UNFINISHED) - self.size]
            self._head += head
            data = _UNFINISHED[self.size : len(self._head)] + data[len(head) :]
        self._file.write(data)
        self.size += len(data)

    def close(self) -> None:
        self._file.close()

    def finish(self) -> None:
        self.close()
        with self.path.open("r+b", buffering=0) as file:
            os.fsync(file.fileno())  # first, or a power cut could leave a sound start to a partial file
            file.write(self._head)
            os.fsync(file.fileno())


class Staging(AbstractContextManager["Staging"]):
    """Whatever was not published by the end of the `with` is removed."""

    def __init__(self, target: str | os.PathLike[str], overwrite: bool) -> None:
        is_path = isinstance(target, str | os.PathLike) and os.fspath(target)
        if not is_path or re.search("://|\0", str(target)):
            raise ConfigError("The path to write must name a file or folder on this machine.")
        self.target = Path(os.path.realpath(os.path.expanduser(target)))
        self.may_overwrite = overwrite
        self._root = self.target.parent / f".{self.target.name}.partial"
        self._folder, self._old = self._root / "new", self._root / "old"
        self._files: dict[str, StagedFile] = {}
        self._pid = os.getpid()
        with self.explaining():
            self._lock: ExitStack | None = self._take_over()

    def open(self, name: str) -> StagedFile:
        """`name` is relative to the target if that is a folder, and else to the target's folder."""
        self._files[name] = StagedFile(self._folder / name)
        return self._files[name]

    def rename(self, name: str, new_name: str) -> None:
        file = self._files[new_name] = self._files.pop(name)
        file.close()
        os.renames(file.path, self._folder / new_name)
        file.path = self._folder / new_name

    def publish_files(self) -> None:
        """Put the files beside the target, in the order opened. The last completes the write."""
        self._finish()
        *companions, last = (self.target.parent / name for name in self._files)
        self.refuse_existing(*companions, last)
        if companions:  # so that no file is seen with another's
            self._set_aside(last, *companions)
        for path in (*companions, last):
            os.replace(self._folder / path.name, path)
        _sync(self.target.parent)

    def publish_folder(self) -> None:
        self._finish()
        if self.may_overwrite:
            self._set_aside(self.target)
        self._folder.rename(self.target)  # which takes the place of an empty folder, and of no other
        _sync(self.target.parent)

    def refuse_existing(self, *paths: Path) -> None:
        for path in paths:
            if path.is_dir():
                raise ConfigError(f"{path} is a folder. Name a file, or give a shard size to fill a folder.")
            if path.exists() and not (self.may_overwrite and path.is_file()):
                raise ConfigError(f"{path} already exists. Choose another path, or ask to overwrite it.")

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"can't be written: {error.strerror}. Check the folder's permissions and free space."
            raise DataError(problem, path=str(self.target)) from None

    def discard(self) -> None:
        if self._lock is None or os.getpid() != self._pid:
            return
        for file in self._files.values():
            with suppress(OSError):  # the disk is full, and these bytes aren't wanted
                file.close()
        self._restore_old()
        shutil.rmtree(self._root, ignore_errors=True)
        self._lock.close()
        self._lock = None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.discard()
        if isinstance(error, OSError):
            with self.explaining():
                raise error

    def _take_over(self) -> ExitStack:
        import filelock

        self._root.mkdir(parents=True, exist_ok=True)
        lock, path = ExitStack(), self._root / "lock"
        try:
            lock.enter_context(filelock.FileLock(path, timeout=0, thread_local=False, fallback_to_soft=False))
        except filelock.Timeout:
            raise ConfigError(
                f"{self.target} is being written by another writer. Give each its own path."
            ) from None
        except OSError as error:  # some clusters' file systems have no locks
            if error.filename:  # the lock's file can't even be opened
                raise
        self._restore_old()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        return lock

    def _set_aside(self, *paths: Path) -> None:
        self._old.mkdir()
        for path in filter(Path.exists, paths):
            path.rename(self._old / path.name)

    def _restore_old(self) -> None:
        """If a replacement was cut off between its renames."""
        if self._old.exists() and not self.target.exists():
            for path in sorted(self._old.iterdir(), key=lambda path: path.name == self.target.name):
                path.replace(self.target.parent / path.name)
        shutil.rmtree(self._old, ignore_errors=True)

    def _finish(self) -> None:
        for file in self._files.values():
            file.finish()
        for folder in {self._folder, *(file.path.parent for file in self._files.values())}:
            _sync(folder)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # not every file system can
        os.fsync(descriptor)
    os.close(descriptor)
