"""Finds a service that runs in local mode, from any of this user's processes on the machine.

`loader serve` leaves a marker in the folder of its Ray, which is removed when that Ray ends.
"""

from contextlib import suppress
from pathlib import Path

from loader.cluster.local import SERVICE_MARK, is_private, is_supervised, network_identity, temp_folder
from workers.common.errors import ConfigError, suggest


def require_unused(service: str) -> None:
    if service in running():
        raise ConfigError(
            f"Service {service!r} is already running on this machine. Choose another name, or run "
            f"`loader stop {service}` first."
        )


def mark(folder: Path, service: str) -> None:
    require_unused(service)  # another process may have taken the name while this one's Ray started
    (folder / f"{SERVICE_MARK}{service}").write_text(network_identity())


def unmark(folder: Path, service: str) -> None:
    (folder / f"{SERVICE_MARK}{service}").unlink(missing_ok=True)


def running() -> dict[str, Path]:
    """Each service's name, with the folder of its Ray."""
    found = {}
    for parent in {temp_folder(), Path("/tmp")}:
        for folder in parent.glob("shardloader-*"):
            with suppress(OSError):  # another user's, or just removed
                markers = folder.glob(f"{SERVICE_MARK}*") if is_private(folder) else []
                for marker in markers:
                    if marker.read_text() == network_identity() and is_supervised(folder):
                        found[marker.name.removeprefix(SERVICE_MARK)] = folder
    return found


def no_such_service(service: str) -> ConfigError:
    others = sorted(running())
    return ConfigError(
        f"There is no service {service!r} on this machine. {suggest(service, others) + ' ' if others else ''}"
        "`loader serve` starts one. For one on a cluster, set RAY_ADDRESS."
    )
