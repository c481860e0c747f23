"""Where this user's indexes, and local mode's files, are kept."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

CACHE_VARIABLE = "SHARDLOADER_CACHE_DIR"


def cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shardloader")


def scratch_folder() -> Path | None:
    """For large temporary files: the cache's if possible, since /tmp is often in memory."""
    folder = cache_folder()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK | os.X_OK) else None


def replace_file(target: Path, *parts: bytes | memoryview) -> bool:
    """Atomically. False if the cache can't be written."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=target.parent, suffix=".partial")
        try:
            with open(descriptor, "wb") as file:
                file.writelines(parts)
            os.replace(partial, target)
        except BaseException:
            os.unlink(partial)
            raise
    except OSError:
        return False
    return True
