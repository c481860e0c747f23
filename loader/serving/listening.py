"""Checks where and how a service is to listen."""

import os
import ssl
from pathlib import Path

from loader.cluster.addresses import host_and_port, is_loopback
from loader.cluster.spec import ListenSpec
from loader.flight.tokens import checked_token, digest_of_token
from workers.common.errors import ConfigError


def listen_spec(
    listen: str | None = None,
    tls_certificate: str | os.PathLike[str] | None = None,
    tls_key: str | os.PathLike[str] | None = None,
    allow_plaintext: bool = False,
    token: str | None = None,
) -> ListenSpec | None:
    given = {
        "tls_certificate": tls_certificate,
        "tls_key": tls_key,
        "allow_plaintext": allow_plaintext,
        "token": token,
    }
    if listen is None:
        for name in (name for name, value in given.items() if value):
            raise ConfigError(f"{name} is for a service that listens. Give listen too, as in 0.0.0.0:8815.")
        return None
    if not (address := host_and_port(listen)):
        raise ConfigError(f"listen is {listen!r}. Give HOST:PORT, such as 0.0.0.0:8815 or 127.0.0.1:8815.")
    if not isinstance(allow_plaintext, bool):
        raise ConfigError(f"allow_plaintext is {allow_plaintext!r}. Give True or False.")
    tls = _tls(tls_certificate, tls_key) if tls_certificate or tls_key else None
    if not (tls or allow_plaintext or is_loopback(address[0])):
        raise ConfigError(
            f"listen is {listen!r}, which other hosts can reach, and without TLS they could read the token "
            "and the batches. Give tls_certificate and tls_key, or set allow_plaintext on a network that you "
            "trust."
        )
    from loader.flight.server.endpoint import EndpointActor

    return ListenSpec(*address, EndpointActor, digest_of_token(checked_token(token)), tls)


def _tls(
    certificate: str | os.PathLike[str] | None, key: str | os.PathLike[str] | None
) -> tuple[bytes, bytes]:
    if not (certificate and key):
        has, lacks = ("tls_certificate", "tls_key")[:: 1 if certificate else -1]
        raise ConfigError(f"{has} is given without {lacks}. Give both, as PEM files.")
    contents = []
    for name, path in (("tls_certificate", certificate), ("tls_key", key)):
        if "-----BEGIN" in os.fspath(path):  # so that no message shows a key
            raise ConfigError(f"{name} is a PEM file's text. Give the file's path.")
        try:
            contents.append(Path(path).read_bytes())
        except OSError as error:
            raise ConfigError(
                f"{name} is {os.fspath(path)!r}, which can't be read: {error.strerror}."
            ) from None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise ConfigError(
            f"tls_key and tls_certificate can't be used together: {error.strerror}. Give PEM files of a "
            "certificate and of its own key, with no passphrase."
        ) from None
    return contents[0], contents[1]
