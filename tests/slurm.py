"""A real Slurm whose hosts are namespaces, joined to one switch and to nothing else."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.cluster import QUIET
from tests.helpers import eventually, run, start
from tests.network import switched_hosts

_OWN_NAMESPACES = ["unshare", "--mount-proc", "--uts", "--pid", "--kill-child"]

needs_slurm = pytest.mark.skipif(
    not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch", "openssl", "unshare")))
    or subprocess.run([*_OWN_NAMESPACES, "true"], capture_output=True).returncode != 0,
    reason="needs Slurm, munge, openssl and the privilege to make namespaces",
)

HOSTS = {name: f"10.99.3.{n}" for n, name in enumerate(("login", "cpu1", "cpu2", "gpu1", "gpu2"), 1)}

_CONFIG = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/local
SlurmdSpoolDir={folder}/local
SlurmctldPidFile={folder}/local/pid
SlurmdPidFile={folder}/local/pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
MessageTimeout=60
KillWait=5
NodeName=cpu[1-2],gpu[1-2] CPUs=2
PartitionName=cpu Nodes=cpu[1-2]
PartitionName=gpu Nodes=gpu[1-2]
"""

# Names come from the hosts file alone. Each host has its own shared memory, and its own folder `local`.
_BOOT = """
    cd "$0" && hostname "$1" && shift && mount --bind hosts /etc/hosts &&
    mount --bind resolv.conf /etc/resolv.conf && mount -t tmpfs none /dev/shm && mount -t tmpfs none local &&
    exec "$@" >>log 2>&1
"""


@contextmanager
def running_slurm():
    """Gives a function that runs a command on the login host, as a user whose environment is this one."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", prefix="slurm-")))
        variables = _write_files(folder)
        networks = stack.enter_context(switched_hosts(*HOSTS.values()))
        munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge", f"--key-file={folder}/key"]
        munged += [f"--pid-file={folder}/local/pid", f"--seed-file={folder}/local/seed"]
        stack.enter_context(_daemon(networks[0], folder, "login", munged, variables))
        eventually((folder / "munge").exists)
        login, *_ = (
            stack.enter_context(
                _daemon(
                    network, folder, name, ["slurmctld" if name == "login" else "slurmd", "-D"], variables
                )
            )
            for name, network in zip(HOSTS, networks, strict=True)
        )
        eventually(lambda: "Running as primary controller" in (folder / "log").read_text(), 60)
        words = ["nsenter", f"--target={login.pid}", "--net", "--mount", "--uts"]
        yield lambda *command, cwd="/": run([*words, f"--wd={cwd}", *command], **variables)


def _write_files(folder):
    folder.chmod(0o755)
    (folder / "local").mkdir()
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
    (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{a} {n}\n" for n, a in HOSTS.items()))
    (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is on
    return QUIET | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "RAY_TMPDIR": folder / "local",
        "SLURM_CONF": folder / "slurm.conf",
        "HOME": folder,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }


@contextmanager
def _daemon(network, folder, name, command, variables):
    """In a namespace of processes, so that all that it starts ends with it."""
    process = start([*network, *_OWN_NAMESPACES, "sh", "-c", _BOOT, folder, name, *command], **variables)
    try:
        yield process
    finally:
        for child in psutil.Process(process.pid).children():
            child.kill()
        process.communicate()
