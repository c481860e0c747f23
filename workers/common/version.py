"""The version, which a trainer and its workers must share."""

import os

from workers.common.errors import WorkerError

__version__ = "1.4.0"


def require_version(callers: str) -> None:
    if callers != __version__:
        raise WorkerError(
            f"The caller has shardloader {callers}, but host {os.uname().nodename} runs {__version__}. "
            "Install the same version on every node, and restart any service that was started before."
        )
