"""Network namespaces, for tests whose traffic might otherwise leave the machine."""

import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from tests.helpers import run, start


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


@contextmanager
def two_hosts(*addresses):
    """Gives such words for two networks, joined by one cable called "wire" and to nothing else."""
    with loopback_only() as first, loopback_only() as second:
        far_end = second[1].split("/")[2]
        run([*first, "ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", far_end])
        for host, address in zip((first, second), addresses, strict=True):
            run([*host, "ip", "address", "add", f"{address}/24", "dev", "wire"])
            run([*host, "ip", "link", "set", "wire", "up"])
        yield first, second


@contextmanager
def switched_hosts(*addresses):
    """Gives such words for several networks, each joined to one switch by a cable called "wire"."""
    with ExitStack() as networks:
        switch, *hosts = (networks.enter_context(loopback_only()) for _ in range(1 + len(addresses)))
        run([*switch, "ip", "link", "add", "hub", "up", "type", "bridge"])
        for number, (host, address) in enumerate(zip(hosts, addresses, strict=True)):
            far_end = ["peer", "name", "wire", "netns", host[1].split("/")[2]]
            run(
                [
                    *switch,
                    "ip",
                    "link",
                    "add",
                    f"port{number}",
                    "up",
                    "master",
                    "hub",
                    "type",
                    "veth",
                    *far_end,
                ]
            )
            run([*host, "ip", "address", "add", f"{address}/24", "dev", "wire"])
            run([*host, "ip", "link", "set", "wire", "up"])
        yield hosts


def counting_way_out():
    """Such words for a network of its own, whose way out leads nowhere and counts what takes it."""
    network = """
        sysctl -qw net.ipv6.conf.default.disable_ipv6=1 2>/dev/null
        ip link set lo up && ip link add out type veth peer name far &&
        ip link set out up && ip link set far up &&
        ip address add 192.0.2.2/24 dev out && ip route add default via 192.0.2.1 && exec "$@"
    """
    return ["unshare", "--net", "sh", "-c", network, "sh"]


def packets_out():
    return psutil.net_io_counters(pernic=True)["out"].packets_sent


def the_way_out_counts():
    before = packets_out()
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"control", ("192.0.2.1", 9))
    return packets_out() > before
