"""Network namespaces, for tests whose traffic might otherwise leave the machine."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.helpers import start


def _can_make_network():
    probe = ["unshare", "--net", "ip", "link", "add", "out", "type", "veth", "peer", "name", "far"]
    has_tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return has_tools and not subprocess.run(probe, capture_output=True).returncode


needs_network_namespace = pytest.mark.skipif(
    not _can_make_network(), reason="needs the privilege to make a network namespace"
)


@contextmanager
def loopback_only():
    """Gives the words to put before a command, to run it in a network that has nothing but loopback."""
    holder = start(["unshare", "--net", "sh", "-c", "ip link set lo up && echo ready && exec cat"])
    try:
        assert holder.stdout.readline() == "ready\n"
        yield ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    finally:
        holder.communicate()
