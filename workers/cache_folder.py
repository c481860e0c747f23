"""Where this user's indexes, and local mode's files, are kept."""

import os
from pathlib import Path

CACHE_VARIABLE = "SHARDLOADER_CACHE_DIR"


def cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shardloader")
