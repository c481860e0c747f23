"""Addresses of the form HOST:PORT."""

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit


def host_and_port(address: object) -> tuple[str, int] | None:
    """None if it isn't one. An IPv6 host is in brackets."""
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port is not None and parts.netloc == address and "@" not in parts.netloc:
            return parts.hostname, parts.port
    return None


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")
