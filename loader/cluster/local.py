"""A trainer's side of local mode: it finds this host's supervisor, or starts it.

The process that gets the lock binds the socket, and hands both to a new supervisor. The supervisor keeps
them until its last client's connection closes, which happens however the client ends.
"""

import fcntl
import hashlib
import json
import os
import socket
import stat
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

from loader.cluster.ray_private import LOCAL_ENVIRONMENT
from loader.cluster.sharing import cgroups, job_traits
from loader.cluster.spec import JOB_PREFIX, UNNAMED
from workers.common.cache_dir import CACHE_VARIABLE, cache_folder
from workers.common.errors import WorkerError
from workers.common.retry import polling
from workers.common.version import __version__

SOCKET_NAME, LOCK_NAME, LOG_NAME = "supervisor.sock", "supervisor.lock", "supervisor.log"
SERVICE_MARK = "service-"  # and its name, for a file in the folder of its Ray

_PACKAGE_ROOT = Path(__file__).resolve().parents[2]
# The fork makes the supervisor no trainer's child, so that it neither dies with one nor is left a zombie.
_LAUNCH = "import os; os.fork() and os._exit(0); from loader.cluster.supervisor import main; main()"
_JOIN_SECONDS = 30.0
_LONGEST_TEMP_PATH = 12  # sockets lie 90 bytes deeper, and a socket's path has at most 103 on some systems


class LocalRay:
    """Keeps local mode's Ray alive. Making one starts it if need be, and does not wait for it.

    `workers` are started along with a new Ray. Given a `folder`, it joins the Ray there or fails. With
    neither, it is the Ray for services. `unnamed` is the name under which this job's own workers run.
    """

    def __init__(self, workers: int, folder: Path | None = None) -> None:
        self._workers = workers
        self._may_start = folder is None
        # A process can join only one Ray, so while services run, it joins theirs in case it uses one later.
        services = services_folder()
        is_with_services = not workers or (any(services.glob(f"{SERVICE_MARK}*")) and is_supervised(services))
        self.folder = folder or (services if is_with_services else runtime_folder())
        self.unnamed = JOB_PREFIX + _digest(job_traits()) if folder or is_with_services else UNNAMED
        self._address: str | None = None
        self._connection = self._join()

    def has_answered(self, seconds: float) -> bool:
        return self._address is not None or bool(wait([self._connection], seconds))

    def await_address(self, timeout: float) -> str:
        if self._address is not None:
            return self._address
        problem = "did not start"
        for _ in range(3):
            self._connection.settimeout(timeout)
            try:
                with self._connection.makefile("rb") as lines:
                    line = lines.readline()
            except TimeoutError:
                problem = f"did not start in {timeout:g} s. On a busy machine, raise timeout="
                break
            except ConnectionError:
                line = b""
            if line:
                self._address = _accept(json.loads(line))
                return self._address
            self._connection.close()  # that supervisor was just leaving
            self._connection = self._join()
        log = ""
        with suppress(OSError):
            log = (self.folder / LOG_NAME).read_text(errors="replace")[-2000:]
        raise WorkerError(f"The local Ray {problem}. workers=0 runs without it. Its log ends:\n{log}")

    def is_attached(self) -> bool:
        """Whether the Ray that this process is connected to is this one."""
        return bool(sys.modules["ray"].get_runtime_context().gcs_address == self._address)

    def leave(self) -> None:
        self._connection.close()

    def _join(self) -> socket.socket:
        if not self._may_start:
            with suppress(FileNotFoundError, ConnectionRefusedError):
                return _connect(self.folder)
            raise WorkerError("The local service has just ended. `loader serve` starts it again.")
        try:
            # A supervisor that is leaving holds the lock, and then removes the folder.
            return polling(self._connect_or_start, _JOIN_SECONDS, 0.02, BlockingIOError, FileNotFoundError)
        except (BlockingIOError, FileNotFoundError):
            problem = f"The holder of {self.folder / LOCK_NAME} does not answer. End that process."
        except OSError as error:
            problem = f"Local mode can't use {self.folder}: {error}. Set TMPDIR to a short, writable path."
        raise WorkerError(problem)

    def _connect_or_start(self) -> socket.socket:
        _make_private(self.folder)
        with suppress(FileNotFoundError, ConnectionRefusedError):
            return _connect(self.folder)
        lock_path = self.folder / LOCK_NAME
        with open(lock_path, "a") as lock, socket.socket(socket.AF_UNIX) as listener:
            # Not filelock, whose release would also unlock the copy that the supervisor inherits.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(lock.fileno()), lock_path.stat()):
                raise FileNotFoundError(lock_path)
            (self.folder / SOCKET_NAME).unlink(missing_ok=True)
            listener.bind(str(self.folder / SOCKET_NAME))
            listener.listen(1024)
            connection = _connect(self.folder)  # first, so that it sees us leave even if we die now
            descriptors = (listener.fileno(), lock.fileno())
            command = [sys.executable, "-P", "-c", _LAUNCH]
            with open(self.folder / LOG_NAME, "wb") as log:
                subprocess.run(
                    [*command, str(self.folder), str(self._workers), *map(str, descriptors)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=_quiet_environment(),
                    pass_fds=descriptors,
                    start_new_session=True,  # signals to one trainer's group must not end the others' Ray
                    check=False,
                )
            return connection


def runtime_folder() -> Path:
    """One for all the processes that can share workers."""
    return temp_folder() / f"shardloader-{_digest([services_folder().name, *job_traits()])}"


def services_folder() -> Path:
    """One for all the processes that can share a Ray: same code, user, cache and container."""
    traits = [os.getuid(), socket.gethostname(), sys.prefix, _PACKAGE_ROOT, __version__, cache_folder()]
    traits += map(os.environ.get, ("HOME", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"))
    return temp_folder() / f"shardloader-{_digest([*traits, *_namespaces('net', 'pid', 'mnt'), cgroups()])}"


def temp_folder() -> Path:
    parent = tempfile.gettempdir()
    return Path(parent if len(os.fsencode(parent)) <= _LONGEST_TEMP_PATH else "/tmp")


def network_identity() -> str:
    """Equal for processes that can attach to each other's Ray."""
    return " ".join([socket.gethostname(), *_namespaces("net", "pid")])


def is_private(folder: Path) -> bool:
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077


def is_supervised(folder: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as connection:
        return connection.connect_ex(str(folder / SOCKET_NAME)) == 0


def _digest(traits: list[object]) -> str:
    return hashlib.blake2b(repr(traits).encode(), digest_size=5).hexdigest()


def _namespaces(*kinds: str) -> list[str]:
    try:
        return [os.readlink(f"/proc/self/ns/{kind}") for kind in kinds]
    except OSError:
        return []


def _make_private(folder: Path) -> None:
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    if not is_private(folder):
        raise PermissionError("it is not a private folder of this user")


def _connect(folder: Path) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(folder / SOCKET_NAME))
        return connection.dup()


def _accept(announcement: dict[str, str]) -> str:
    if "error" in announcement:
        raise WorkerError(f"The local Ray did not start. workers=0 runs without it.\n{announcement['error']}")
    if "token" in announcement:
        os.environ["RAY_AUTH_TOKEN"] = announcement["token"]
    return announcement["address"]


def _quiet_environment() -> dict[str, str]:
    # The script's own folder is left out: a file there could hide a module that Ray imports.
    paths = [Path(path).resolve() for path in sys.path]
    if not sys.flags.safe_path and paths[:1] != [_PACKAGE_ROOT]:
        paths = paths[1:]
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        CACHE_VARIABLE: str(cache_folder()),
        **LOCAL_ENVIRONMENT,
        "OMP_NUM_THREADS": "1",
    }
